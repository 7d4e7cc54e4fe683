"""Fitting a run into memory, and if it does not fit, finding settings with which it would."""

from bisect import bisect
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any

from minilora.core.batch import Example
from minilora.data.examples import Group
from minilora.errors import InputError
from minilora.options.config import Config, flag
from minilora.system.attention_kernel import choose_kernel
from minilora.system.disk import Json
from minilora.system.memory import GIB, resident
from minilora.system.messages import chose, note
from minilora.system.precision import NAMES, Precision, choose_precision
from minilora.training.memory import Footprint, Generation, measure
from minilora.training.plan import Plan, choose_plan, heaviest_steps
from minilora.training.setup.combinations import check_combination
from minilora.training.setup.decide import Setup, most_to_skip
from minilora.training.setup.resume import MAY_CHANGE


@dataclass(frozen=True)
class Budget:
    """What a plan is made from. It is taken before the weights are read."""

    limit: float
    in_use: float
    shares: list[list[Group]]  # what each process takes of the heaviest steps
    footprint: Footprint
    savings: Json  # the changes of settings that would save memory, the most harmless first


def take_budget(setup: Setup) -> Budget:
    config = setup.config
    world = setup.world
    # All ranks plan for the one that is worst off, so that they agree.
    limit = min(world.gather(setup.device.memory))
    if config.max_memory:
        limit = config.max_memory * GIB
    in_use = max(world.gather(resident())) if setup.device.kind == "cpu" else 0
    steps = heaviest_steps(setup.examples, setup.hyper)
    shares = [share for step in steps for share in world.shares(step)]
    lengths = setup.held_out.group_lengths()
    if lengths and not config.max_length:  # Then nothing else keeps a held-out row within reach.
        shares.append([setup.held_out.group(lengths.index(max(lengths)))])
    footprint = footprint_with(setup, config, setup.precision, in_use)
    return Budget(limit, in_use, shares, footprint, allowed_savings(setup))


def footprint_with(setup: Setup, config: Config, precision: Precision, in_use: float) -> Footprint:
    model = setup.skeleton.model
    kind = setup.device.kind
    quant = str(config.quant)
    footprint = measure(model, kind, precision, quant, config.optimizer, setup.world, in_use)
    if setup.scoring:
        lengths = [len(question.prompt_ids) for question in setup.scoring.questions]
        generation = Generation(len(lengths), max(lengths), setup.scoring.max_new_tokens)
        footprint = replace(footprint, generation=generation)
    if config.add_tokens or config.tokenizer:  # New tokens train, so backward reaches them.
        return replace(footprint, first_trained_layer=0, whole_logits=True)
    if setup.plugins.has_objective and config.objective == "sft":  # It may ask for logits.
        return replace(footprint, whole_logits=True)
    return footprint


def plan_memory(setup: Setup, budget: Budget) -> Plan:
    config = setup.config
    footprint = budget.footprint
    earlier = setup.progress.split
    plan = None
    if earlier and config.micro_tokens == config.checkpointing == "auto":
        plan = choose_plan(footprint, budget.shares, *earlier, budget.limit)
    if plan is None or not plan.fits:
        asked = (config.micro_tokens, config.checkpointing)
        plan = choose_plan(footprint, budget.shares, *asked, budget.limit)

    if not plan.fits:
        reason = "the smallest possible"
    elif (plan.micro_tokens, plan.checkpointing) == earlier:
        reason = "as before the resume"
    else:
        reason = f"the fastest that fits {budget.limit / GIB:.1f} GiB"
    chose("micro-tokens", plan.micro_tokens, reason if config.micro_tokens == "auto" else "as set")
    layers = len(footprint.layers)
    recomputed = round(plan.checkpointing * layers)
    mode = {0: "off", layers: "on"}.get(recomputed, f"{recomputed} of {layers} layers")
    chose("checkpointing", mode, reason if config.checkpointing == "auto" else "as set")
    if setup.scoring:
        size = footprint.generation_bytes(plan.answers_at_once) / GIB
        reason = f"{size:.2f} GiB between steps, in place of their activations"
        chose("answering", f"{plan.answers_at_once} rows at once", reason)
    uses = ", ".join(f"{name} {size / GIB:.2f}" for name, size in plan.uses.items())
    chose("memory", f"about {plan.peak / GIB:.2f} GiB", uses)
    if not all(kept.measured for kept in footprint.layers):
        note("A custom layer cannot run on the meta device, so its activations are only guessed.")
    return plan


def suggest_int8_products(setup: Setup) -> None:
    """On a narrow model, rounding to int8 takes most of the time that the products save."""
    config = setup.config
    device = setup.device
    gains = (
        device.kind == "cpu" and device.native_int8 and setup.skeleton.model.sizes.hidden >= 2048
    )
    if not gains or config.resume or config.quant not in ("none", "int8"):
        return
    if is_allowed(setup, {"quant": "w8a8"}):
        note("This CPU multiplies int8 natively, so --quant w8a8 should train this model faster.")


def plan_for_length(
    config: Config, footprint: Footprint, budget: Budget, length: int | None
) -> Plan:
    """The plan if no example had more tokens than that."""
    shares = [[[cut(one, length) for one in group] for group in share] for share in budget.shares]
    if length and footprint.generation:
        longest = min(length, footprint.generation.longest_prompt)
        footprint = replace(
            footprint, generation=replace(footprint.generation, longest_prompt=longest)
        )
    return choose_plan(footprint, shares, config.micro_tokens, config.checkpointing, budget.limit)


def length_that_fits(setup: Setup, budget: Budget) -> int | None:
    """The most tokens that a row may have, if only a few rows have more."""
    lengths = sorted(setup.examples.lengths() + setup.held_out.lengths(), reverse=True)

    def fits(length: int) -> bool:
        return plan_for_length(setup.config, budget.footprint, budget, length).fits

    candidates = lengths[: 1 + most_to_skip(len(lengths))]
    skipped = bisect(candidates, False, key=fits)
    return candidates[skipped] if skipped < len(candidates) else None


def does_not_fit(setup: Setup, plan: Plan, remedy: str) -> InputError:
    source = "what is free; --max-memory overrides that"
    if setup.config.max_memory:
        source = "--max-memory"
    if "--max-length" not in remedy:
        remedy += (
            f" The longest example has {setup.longest:,} tokens, which --max-length would cut."
        )
    if plan.uses.get("generation"):
        remedy += " The metric takes more than a step does: lower --max-new-tokens, or drop it."
    return InputError(
        f"This run needs about {plan.peak / GIB:.1f} GiB and a margin, but has "
        f"{plan.limit / GIB:.1f} GiB ({source}). {remedy}"
    )


def find_remedy(setup: Setup, budget: Budget) -> str:
    """The savings add up, until the run fits."""
    changes: Json = {}
    lengths = [("max_length", length) for length in shorter_lengths(setup)]
    for name, value in [*budget.savings.items(), *lengths]:
        if setup.config.resume and name not in MAY_CHANGE:
            continue
        changes[name] = value
        config = replace(setup.config, **changes)
        precision = setup.precision
        if "dtype" in changes:
            precision, _ = choose_precision(setup.device, config.dtype, config.master_dtype)
        footprint = footprint_with(setup, config, precision, budget.in_use)
        plan = plan_for_length(config, footprint, budget, config.max_length)
        if plan.fits:
            return f"With {as_flags(changes)} it needs {plan.peak / GIB:.1f} GiB, and fits."
    remedy = "No setting makes it fit. Use a smaller model or a larger device"
    if not setup.config.shard and is_allowed(setup, {"shard": True}):
        remedy += ", or --shard over several devices"
    return remedy + "."


def advice(budget: Budget) -> str:
    """For when memory runs out although the plan fitted, so no estimate can be trusted."""
    flags = [as_flags({name: value}) for name, value in budget.savings.items()]
    tries = ", ".join([*flags, "a lower --max-memory or --max-length"])
    return f"In a new run, try {tries}, or a smaller model."


def as_flags(changes: Json) -> str:
    return " ".join(f"{flag(name)} {value}" for name, value in changes.items())


def allowed_savings(setup: Setup) -> Json:
    config = setup.config
    device = setup.device
    wanted: dict[str, Any] = {"micro_tokens": "auto", "checkpointing": "auto"}
    fp16_works = device.kind == "cuda" and setup.skeleton.model.FITS_FP16
    if NAMES[setup.precision.compute] == "fp32" and (device.native_bf16 or fp16_works):
        wanted["dtype"] = "bf16" if device.native_bf16 else "fp16"
    if config.quant in ("none", "int8", "w8a8"):
        wanted["quant"] = "nf4"
    if config.optimizer == "adamw":
        wanted["optimizer"] = "adamw8bit"
    savings: Json = {}
    for name, value in wanted.items():
        if getattr(config, name) != value and is_allowed(setup, savings | {name: value}):
            savings[name] = value
    return savings


def is_allowed(setup: Setup, changes: Json) -> bool:
    config = replace(setup.config, **changes)
    model = setup.skeleton.model
    masked = model.needs_mask(setup.longest)
    try:
        check_combination(config, setup.plugins, setup.description, model, setup.device)
        if "dtype" in changes:
            precision, _ = choose_precision(setup.device, config.dtype, config.master_dtype)
            head_dim = model.pattern.head_dim
            choose_kernel(setup.device, precision.compute, head_dim, masked, config.attention)
    except InputError:
        return False
    return True


def shorter_lengths(setup: Setup) -> list[int]:
    """A row is skipped if its prompt fills --max-length, so half of the prompts must fit."""
    sets = [examples for examples in (setup.examples, setup.held_out) if len(examples)]
    usual_prompt = max(median_low(examples.prompt_lengths) for examples in sets)
    return [length for length in (2048, 512, 256, 128) if usual_prompt < length < setup.longest]


def cut(example: Example, length: int | None) -> Example:
    trained = example.trained[:length]
    return Example(example.ids[:length], [*trained[:-1], True])
