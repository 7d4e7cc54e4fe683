"""All that a run decides before it reads any weights, so that a refusal costs nothing."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from minilora.adapter import adapter_config
from minilora.assemble import Assembly
from minilora.checkpoint import check_data, check_settings
from minilora.config import Config
from minilora.data.batches import step_indices
from minilora.data.chat import Format
from minilora.data.dataset import Source, open_data
from minilora.data.examples import Example, Examples
from minilora.device import GIB, Device, resident
from minilora.disk import Json
from minilora.distributed import World
from minilora.lora import add_lora, lora_layers, targeted
from minilora.messages import InputError, chose, note
from minilora.models.trainable import trainable, unfreeze
from minilora.plan import Plan, Planner, heaviest_steps
from minilora.precision import DTYPES, NAMES, Precision, choose_precision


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
        precision = replace(precision, compute=DTYPES[state["dtype"]])
        reason = "as before the resume"
    chose("compute", NAMES[precision.compute], reason)
    wide = config.master_dtype == "fp32"
    chose("masters", config.master_dtype, "so that small updates count" if wide else "as set")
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
        raise InputError("--compile goes with neither --quant nor --shard. Drop one of them.")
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
    chose("steps", steps, f"{per_epoch} to an epoch, in batches of {config.batch_size}")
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
    config = replace(run.config, dtype=NAMES[run.precision.compute])  # type: ignore[arg-type]
    # All ranks plan for the one that is worst off, so they agree.
    used = max(world.gather(resident())) if run.device.kind == "cpu" else 0
    device = replace(run.device, memory=min(world.gather(run.device.memory)), used=used)
    steps = heaviest_steps(config, run.examples, run.steps)
    planner = Planner(run.parts.model, config, device, world, steps)
    plan, reason = planner.choose(state.get("split"))
    chose("micro-tokens", plan.micro_tokens, reason if config.micro_tokens == "auto" else "as set")
    mode = "on" if plan.checkpointing else "off"
    chose("checkpointing", mode, reason if config.checkpointing == "auto" else "as set")
    shares = ", ".join(f"{name} {size / GIB:.2f}" for name, size in plan.parts.items())
    chose("memory", f"about {plan.peak / GIB:.2f} GiB", shares)
    if plan.fits:
        return plan, None
    where = "--max-memory" if config.max_memory else "what is free; --max-memory overrides that"
    return plan, (
        f"This run needs about {plan.peak / GIB:.1f} GiB and a margin, but has "
        f"{plan.limit / GIB:.1f} GiB ({where}). {planner.remedy()}"
    )
