"""The fastest way to split a step that fits the memory, and if none does, what would."""

import heapq
import math
from dataclasses import dataclass, replace
from typing import Any

from minilora.config import Config, flag
from minilora.data.batches import BEST_PASS, passes
from minilora.data.examples import Example
from minilora.device import GIB, Device, resident
from minilora.memory import fixed_bytes, pass_bytes
from minilora.messages import chose
from minilora.precision import NAMES
from minilora.run import Run

MARGIN = 1.1  # for what the estimate misses, such as a fragmented heap
HOLES = 0.1 * GIB  # in a heap that keeps what is freed, which is faster
Split = tuple[int, bool]  # tokens in a pass, and checkpointing
Steps = list[list[Example]]


@dataclass(frozen=True)
class Plan:
    micro_tokens: int
    checkpointing: bool
    parts: dict[str, float]  # bytes
    limit: float

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.peak * MARGIN <= self.limit

    @property
    def roomy(self) -> bool:
        return "heap" in self.parts


def heaviest_steps(run: Run) -> Steps:
    """The few steps with the most tokens, and the one with the longest row."""
    lengths = run.examples.lengths()
    count = min(run.steps, 3 * math.ceil(len(lengths) / run.config.batch_size))
    every = [run.indices_of(step) for step in range(1, count + 1)]
    chosen = heapq.nlargest(8, every, key=lambda rows: sum(lengths[i] for i in rows))
    chosen.append(max(every, key=lambda rows: max(lengths[i] for i in rows)))
    return [[run.examples[i] for i in rows] for rows in chosen]


def splits(config: Config, device: Device) -> list[Split]:
    """Fastest first. Checkpointing costs a second forward pass; only tiny passes cost more."""
    best = BEST_PASS[device.kind]
    if device.kind == "cpu" and config.dtype == "fp32":  # where a token takes twice the memory
        best = best * 3 // 4
    sizes = [best >> n for n in range(best.bit_length() - 6)]  # none below 64
    if isinstance(config.micro_tokens, int):
        sizes = [config.micro_tokens]
    modes = {"auto": (False, True), "on": (True,), "off": (False,)}[config.checkpointing]
    every = [(size, mode) for mode in modes for size in sizes]
    return sorted(every, key=lambda split: split[0] < min(best // 4, 1024))


def choose_plan(run: Run, steps: Steps) -> tuple[Plan, str]:
    """The first plan that fits, else the smallest. A resumed run tries its earlier split first."""
    model, config, device, earlier = run.parts.model, run.config, run.device, run.progress.split
    limit = config.max_memory * GIB if config.max_memory else device.memory
    fixed, options = fixed_bytes(model, config, device, run.world), splits(config, device)
    if earlier and config.micro_tokens == config.checkpointing == "auto":
        options.insert(0, earlier)
    shares, plans = [share for step in steps for share in run.world.shares(step)], []
    for size, mode in options:
        every = (rows for share in shares for rows in passes(share, size))
        worst = max(pass_bytes(model, config, device, rows, mode) for rows in every)
        parts = fixed | {"activations": worst}
        # Such a heap can grow to half as much again as planned, so it needs room to spare.
        if device.kind == "cpu" and 2 * (sum(parts.values()) + HOLES) < limit:
            parts["heap"] = HOLES
        plans.append(plan := Plan(size, mode, parts, limit))
        if plan.fits:
            reason = f"the fastest that fits {limit / GIB:.1f} GiB"
            return plan, "as before the resume" if (size, mode) == earlier else reason
    return min(plans, key=lambda plan: plan.peak), "the smallest possible"


def remedy(run: Run, steps: Steps) -> str:
    """Settings that would fit. They add up, the most harmless first."""
    config, device = run.config, run.device
    savings: list[tuple[str, Any]] = [("micro_tokens", "auto"), ("checkpointing", "auto")]
    if config.dtype == "fp32" and (device.native_bf16 or device.kind == "cuda"):
        savings.append(("dtype", "bf16" if device.native_bf16 else "fp16"))
    if config.targets != ("none",):
        savings.append(("quant", "nf4"))
    if config.optimizer == "adamw":
        savings.append(("optimizer", "adamw8bit"))
    longest = max(len(row.ids) for step in steps for row in step)
    savings += [("max_length", n) for n in (2048, 512, 256, 128) if n < longest]
    changes: dict[str, Any] = {}
    for name, value in savings:
        if getattr(config, name) != value:
            changes[name] = value
            shorter = [[cut(row, changes.get("max_length")) for row in step] for step in steps]
            plan, _ = choose_plan(replace(run, config=replace(config, **changes)), shorter)
            if plan.fits:
                flags = " ".join(f"{flag(name)} {value}" for name, value in changes.items())
                return f"With {flags} it needs {plan.peak / GIB:.1f} GiB, and fits."
    return "No setting makes it fit. Use a smaller model, or --shard over several devices."


def cut(example: Example, length: int | None) -> Example:
    return Example(example.ids[:length], [*example.trained[:length][:-1], True])


def plan_memory(run: Run) -> tuple[Plan, str | None]:
    """The plan, and if even that does not fit, why not and what would."""
    config = replace(run.config, dtype=NAMES[run.precision.compute])  # type: ignore[arg-type]
    # All ranks plan for the one that is worst off, so they agree.
    used = max(run.world.gather(resident())) if run.device.kind == "cpu" else 0
    device = replace(run.device, memory=min(run.world.gather(run.device.memory)), used=used)
    run, steps = replace(run, config=config, device=device), heaviest_steps(run)
    plan, reason = choose_plan(run, steps)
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
        f"{plan.limit / GIB:.1f} GiB ({where}). {remedy(run, steps)}"
    )
