"""A planned run gets its weights and optimiser, fresh or from a checkpoint."""

from itertools import compress

import torch

from minilora.checkpoint import restore
from minilora.device import tune_allocator
from minilora.messages import InputError, chose, note
from minilora.models.decoder import Decoder
from minilora.models.trainable import train_rows, trainable, untrained_tokens
from minilora.optim import make_optimizer
from minilora.plan import Plan
from minilora.quant import QuantLinear
from minilora.resume import check_base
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


def add_token_rows(run: Run) -> None:
    """Train the rows of new tokens, and of special ones that the base never learnt."""
    model, tokenizer, config = run.parts.model, run.parts.tokenizer, run.config
    progress = run.progress
    new = run.parts.new_ids if config.tokenizer or config.add_tokens else range(0)
    if new:
        chose("token rows", f"{len(new)} new", "they start at the mean of the others, and train")
    if not (config.dry_run or progress.step):
        said = set(compress(run.examples.ids, run.examples.trained)) - set(new)
        special = [token["id"] for token in tokenizer.spec["added_tokens"] if token["id"] in said]
        progress.untrained = untrained_tokens(model, special)
    if progress.untrained:
        names = " ".join(tokenizer.decode([token]) for token in progress.untrained)
        chose("token rows", names, "trained too: the base never learnt them")
    train_rows(model, [*new, *progress.untrained], run.precision.master)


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


def start(run: Run, plan: Plan) -> Learner:
    model = run.parts.model
    tune_allocator(roomy=False)
    for layer in run.parts.stream(run.device, run.precision.master):
        run.world.shard(layer, run.device)
    base = run.parts.describe_base()
    check_base(run.progress, run.parts.repo.name, base)
    run.progress.base = base
    add_token_rows(run)
    count_parameters(model)
    model.train().checkpointing = plan.checkpointing
    if run.config.compile:
        compile_layers(model)
    params = list(trainable(model).values())
    scaler = torch.amp.GradScaler(run.device.kind, enabled=run.precision.scaler)
    optimizer = make_optimizer(params, run.config)
    learner = Learner(model, params, optimizer, scaler, plan.micro_tokens, run.world)
    if run.progress.step:
        restore(learner, run.progress)
        note(f"Resuming after step {run.progress.step:,} of {run.steps:,}.")
    tune_allocator(roomy=run.device.kind != "cpu" or plan.roomy)
    scaler.scale(torch.zeros((), device=model.device))  # sets it up, even on a rank with no rows
    return learner
