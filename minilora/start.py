"""A planned run gets its weights and optimiser, fresh or from a checkpoint, and stores them."""

from itertools import compress
from pathlib import Path

import torch

from minilora.checkpoint import save_checkpoint
from minilora.device import tune_allocator
from minilora.disk import Json
from minilora.distributed import World
from minilora.messages import InputError, chose, note
from minilora.models.decoder import Decoder
from minilora.models.trainable import train_rows, trainable, untrained_tokens
from minilora.optim import make_optimizer
from minilora.plan import Plan
from minilora.precision import NAMES
from minilora.quant import QuantLinear
from minilora.run import Run
from minilora.step import Learner


def count_parameters(model: Decoder) -> tuple[int, int]:
    """Trainable and in all. A quantised layer counts as the matrix that it stands for."""
    packed = [module for module in model.modules() if isinstance(module, QuantLinear)]
    total = sum(m.in_features * m.out_features - m.packed.numel() for m in packed)
    total += sum(param.numel() for param in model.parameters())
    trained = sum(param.numel() for param in trainable(model).values())
    chose("parameters", f"{trained:,} trainable of {total:,}", f"{trained / total:.2%}")
    return trained, total


def add_token_rows(run: Run, state: Json) -> None:
    """Train the rows of new tokens, and of special ones that the base never learnt."""
    model, tokenizer, config = run.parts.model, run.parts.tokenizer, run.config
    new = run.parts.new_ids if config.tokenizer or config.add_tokens else range(0)
    if new:
        chose("token rows", f"{len(new)} new", "they start at the mean of the others, and train")
    if not config.dry_run:
        said = set(compress(run.examples.ids, run.examples.trained)) - set(new)
        special = [token["id"] for token in tokenizer.spec["added_tokens"] if token["id"] in said]
        run.untrained = state["untrained"] if state else untrained_tokens(model, special)
    if run.untrained:
        names = " ".join(tokenizer.decode([token]) for token in run.untrained)
        chose("token rows", names, "trained too: the base never learnt them")
    train_rows(model, [*new, *run.untrained], run.precision.master)


def compile_layers(model: Decoder) -> None:
    """All but attention, which depends on the rows. The rest sees only a number of tokens."""
    try:
        torch.compile(torch.sin)(torch.zeros(2, device=model.device))
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"--compile does not work here ({cause}). Drop it.") from None
    for layer in model.layers:
        for module in layer.children():
            if not hasattr(module, "head_dim"):
                module.compile(dynamic=True)


def start(run: Run, plan: Plan, world: World, state: Json) -> Learner:
    model = run.parts.model
    tune_allocator(roomy=False)
    for layer in run.parts.stream(run.device, run.precision.master):
        world.shard(layer, run.device)
    add_token_rows(run, state)
    count_parameters(model)
    model.train().checkpointing = plan.checkpointing
    if run.config.compile:
        compile_layers(model)
    params = trainable(model)
    scaler = torch.amp.GradScaler(run.device.kind, enabled=run.precision.scaler)
    optimizer = make_optimizer(list(params.values()), run.config)
    if state:
        for name, param in params.items():
            param.data.copy_(state["weights"].pop(name))
        optimizer.load_state_dict(state.pop("optimizer"))
        if state["scaler"]:
            scaler.load_state_dict(state["scaler"])
        note(f"Resuming after step {run.step:,} of {run.steps:,}.")
    tune_allocator(roomy=run.device.kind != "cpu" or plan.roomy)
    scaler.scale(torch.zeros((), device=model.device))  # sets it up, even on a rank with no rows
    return Learner(model, list(params.values()), optimizer, scaler, plan.micro_tokens, world)


def save_state(folder: Path, run: Run, learner: Learner) -> None:
    state = {
        "weights": {name: param.detach() for name, param in trainable(learner.model).items()},
        "optimizer": learner.optimizer.state_dict(),
        "scaler": learner.scaler.state_dict(),
        "history": run.history,
        "answer_before": run.answer_before,
        "untrained": run.untrained,
        "data": run.fingerprints(),
        "date": run.form.today.date().isoformat(),
        "dtype": NAMES[run.precision.compute],
        "split": (learner.micro_tokens, learner.model.checkpointing),
    }
    save_checkpoint(folder, run.config, state)
