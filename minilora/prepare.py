"""From settings to a run that is ready to step: first all that can be refused, then the weights."""

import math
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import torch

from minilora.adapter import adapter_config
from minilora.assemble import Assembly
from minilora.checkpoint import check_data, check_settings, save_checkpoint
from minilora.config import Config
from minilora.data.batches import step_indices
from minilora.data.chat import Format
from minilora.data.dataset import Source, open_data
from minilora.data.examples import Example, Examples
from minilora.device import GIB, Device
from minilora.disk import Json
from minilora.distributed import World
from minilora.lora import add_lora, lora_layers, targeted
from minilora.memory import Plan, make_planner
from minilora.messages import InputError, chose, note
from minilora.models.decoder import Decoder
from minilora.models.trainable import train_rows, trainable, unfreeze, untrained_tokens
from minilora.optim import make_optimizer
from minilora.precision import DTYPES, NAMES, Precision, choose_precision
from minilora.quant import QuantLinear
from minilora.step import Learner


@dataclass
class Run:
    config: Config
    parts: Assembly
    form: Format
    source: Source  # the first data file
    examples: Examples
    held_out: Examples
    steps: int
    device: Device
    precision: Precision
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl
    answer_before: str | None = None
    untrained: list[int] = field(default_factory=list)  # tokens whose rows the base never learnt

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.history[-1]["step"] if self.history else 0

    def examples_of(self, step: int) -> list[Example]:
        seed = None if self.config.no_shuffle else self.config.seed
        indices = step_indices(len(self.examples), self.config.batch_size, seed, step)
        return [self.examples[index] for index in indices]

    def fingerprints(self) -> dict[str, str]:
        return {"training": self.examples.fingerprint(), "held-out": self.held_out.fingerprint()}


def choose_dtypes(config: Config, device: Device, state: Json) -> Precision:
    precision, reason = choose_precision(device, config.dtype, config.master_dtype)
    native = {"fp32": True, "bf16": device.native_bf16, "fp16": device.kind == "cuda"}
    if state and config.dtype == "auto" and native[state["dtype"]]:
        precision, reason = (
            replace(precision, compute=DTYPES[state["dtype"]]),
            "as before the resume",
        )
    chose("compute", NAMES[precision.compute], reason)
    kept = (
        "small updates are not rounded away"
        if config.master_dtype == "fp32"
        else "set by --master-dtype"
    )
    chose("masters", config.master_dtype, kept)
    why = "fp16 gradients would underflow" if precision.scaler else "only fp16 needs one"
    chose("grad scaler", "on" if precision.scaler else "off", why)
    return precision


def choose_what_trains(parts: Assembly) -> None:
    config, model = parts.config, parts.model
    torch.manual_seed(config.seed)
    if config.adapter:
        parts.attach_adapter()
        own = adapter_config(Path(config.adapter)).get("target_modules", Config.targets)
        if config.targets not in (tuple(own), (own,)) and (
            set(targeted(model, config.targets)) != set(lora_layers(model))
        ):
            raise InputError(f"--targets differs from the adapter's own, {own}. Drop --targets.")
    else:
        add_lora(model, config.rank, config.alpha, config.dropout, config.targets)
    unfreeze(model, config.unfreeze, parts.quant)
    if not trainable(model) and not parts.new_ids:
        raise InputError("--targets none leaves nothing to train. Add --unfreeze, as in `all`.")
    if config.compile and (config.shard or parts.quant != "none"):
        raise InputError(
            "--compile needs dense, unsharded layers. Drop it, or --quant and --shard."
        )
    if config.shard and not lora_layers(model):
        raise InputError("--shard spreads a frozen base under LoRA. Drop it, or --targets none.")


def set_up(config: Config, device: Device, state: Json) -> Run:
    """Reads the config, the tokenizer and the data, and no weights."""
    precision = choose_dtypes(config, device, state)
    if device.kind == "mps" and config.optimizer != "adamw":
        raise InputError(f"--optimizer {config.optimizer} needs a CPU or CUDA. Use adamw.")
    sources, held_out = open_data(config)
    parts = Assembly(config)
    config = parts.config
    if state:
        check_settings(state, config)
    choose_what_trains(parts)
    form = parts.format(sources + held_out, state.get("date"))
    _, examples, held = parts.split(sources, held_out, form)
    parts.configure(device, precision, max(examples.lengths() + held.lengths()))
    per_epoch = math.ceil(len(examples) / config.batch_size)
    steps = config.steps or math.ceil(round(config.epochs * per_epoch, 9))
    chose(
        "steps", f"{steps:,}", f"{steps / per_epoch:.3g} epochs, in batches of {config.batch_size}"
    )
    if config.warmup > steps:
        note(f"Warning: --warmup is {config.warmup} steps, so the rate never reaches --lr.")
    if config.patience and (not len(held) or config.eval_every == 0):
        raise InputError("--patience needs held-out rows and evaluations. Give some, or drop it.")
    run = Run(config, parts, form, sources[0], examples, held, steps, device, precision)
    if state:
        check_data(state, run.fingerprints())
        run.history, run.answer_before = state["history"], state["answer_before"]
    return run


def plan_memory(run: Run, world: World, state: Json) -> tuple[Plan, str | None]:
    """The plan, and if even that does not fit, why not and what would."""
    config = run.config
    planner = make_planner(run.parts.model, config, run.device, world, run.examples, run.steps)
    plan, reason = planner.choose(state.get("split"))
    for name, value in {
        "micro_tokens": plan.micro_tokens,
        "checkpointing": "on" if plan.checkpointing else "off",
    }.items():
        name, given = name.replace("_", "-"), getattr(config, name) != "auto"
        chose(name, value, f"set by --{name}" if given else reason)
    shares = ", ".join(f"{name} {size / GIB:.2f}" for name, size in plan.parts.items())
    chose("memory", f"about {plan.peak / GIB:.2f} GiB", shares)
    if planner.fits(plan):
        return plan, None
    where = "--max-memory" if config.max_memory else "what is free; --max-memory overrides that"
    return plan, (
        f"This run needs about {plan.peak / GIB:.1f} GiB and a margin, but has "
        f"{planner.limit / GIB:.1f} GiB ({where}). {planner.remedies()}"
    )


def count_parameters(run: Run) -> tuple[int, int]:
    """Trainable and in all. A quantised layer counts as the matrix that it stands for."""
    model = run.parts.model
    total = sum(p.numel() for name, p in model.named_parameters() if not name.endswith("packed"))
    total += sum(
        m.in_features * m.out_features for m in model.modules() if isinstance(m, QuantLinear)
    )
    trained = sum(param.numel() for param in trainable(model).values())
    chose("parameters", f"{trained:,} trainable of {total:,}", f"{trained / total:.2%}")
    return trained, total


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
    """Read the weights, and put the optimiser where the checkpoint left it."""
    model, tokenizer, master = run.parts.model, run.parts.tokenizer, run.precision.master
    for layer in run.parts.stream(run.device, master):
        world.shard(layer, run.device)
    said = set(compress(run.examples.ids, run.examples.trained))
    special = sorted(
        said & {token["id"] for token in tokenizer.spec["added_tokens"]} - set(run.parts.new_ids)
    )
    if blank := state["untrained"] if state else untrained_tokens(model, special):
        chose(
            "token rows",
            " ".join(tokenizer.decode([n]) for n in blank),
            "trained too: the base never learnt them",
        )
    if new := run.parts.new_ids:
        chose("token rows", f"{len(new)} new", "they start at the mean of the others, and train")
    run.untrained = blank
    train_rows(model, [*new, *blank], master)
    count_parameters(run)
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
