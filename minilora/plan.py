"""The fastest way to split a step that fits the memory, and if none does, what would."""

import heapq
import math
from dataclasses import dataclass, replace
from typing import Any

from minilora.config import Config, flag
from minilora.data.batches import BEST_PASS, passes, step_indices
from minilora.data.examples import Example, Examples
from minilora.device import GIB, Device
from minilora.distributed import World
from minilora.memory import fixed_bytes, pass_bytes
from minilora.models.decoder import Decoder

MARGIN = 1.1  # for what the estimate misses, such as a fragmented heap
HOLES = 0.1 * GIB  # in a heap that keeps what is freed, which is faster
Split = tuple[int, bool]  # tokens in a pass, and checkpointing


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


def heaviest_steps(config: Config, examples: Examples, steps: int) -> list[list[Example]]:
    """The few steps with the most tokens, and the one with the longest row."""
    lengths, seed = examples.lengths(), None if config.no_shuffle else config.seed
    count = min(steps, 3 * math.ceil(len(lengths) / config.batch_size))
    every = [step_indices(len(lengths), config.batch_size, seed, n + 1) for n in range(count)]
    chosen = heapq.nlargest(8, every, key=lambda rows: sum(lengths[i] for i in rows))
    chosen.append(max(every, key=lambda rows: max(lengths[i] for i in rows)))
    return [[examples[i] for i in rows] for rows in chosen]


def splits(config: Config, device: Device) -> list[Split]:
    """Fastest first. Checkpointing costs a second forward pass; only tiny passes cost more."""
    best = BEST_PASS[device.kind]
    sizes = [best >> n for n in range(best.bit_length() - 6)]  # down to 64
    if isinstance(config.micro_tokens, int):
        sizes = [config.micro_tokens]
    modes = {"auto": (False, True), "on": (True,), "off": (False,)}[config.checkpointing]
    every = [(size, mode) for mode in modes for size in sizes]
    return sorted(every, key=lambda split: split[0] < min(best // 4, 1024))


@dataclass(frozen=True)
class Planner:
    model: Decoder  # with all that trains in place
    config: Config  # with its dtype and quantisation decided
    device: Device
    world: World
    steps: list[list[Example]]

    def choose(self, earlier: Split | None = None) -> tuple[Plan, str]:
        """The first plan that fits, else the smallest. A resumed run keeps its `earlier` split."""
        model, config, device, plans = self.model, self.config, self.device, []
        limit = config.max_memory * GIB if config.max_memory else device.memory
        fixed, options = fixed_bytes(model, config, device, self.world), splits(config, device)
        if earlier and config.micro_tokens == config.checkpointing == "auto":
            options.insert(0, earlier)
        shares = [share for step in self.steps for share in self.world.shares(step)]
        for size, mode in options:
            every = (rows for share in shares for rows in passes(share, size))
            worst = max(pass_bytes(model, config, device, rows, mode) for rows in every)
            parts = fixed | {"activations": worst}
            if device.kind == "cpu" and 1.5 * (sum(parts.values()) + HOLES) < limit:
                parts["heap"] = HOLES
            plans.append(plan := Plan(size, mode, parts, limit))
            if plan.fits:
                reason = f"the fastest that fits {limit / GIB:.1f} GiB"
                return plan, "as before the resume" if (size, mode) == earlier else reason
        return min(plans, key=lambda plan: plan.peak), "the smallest possible"

    def remedy(self) -> str:
        """Settings that would fit. They add up, the most harmless first."""
        config, device = self.config, self.device
        savings: list[tuple[str, Any]] = [("micro_tokens", "auto"), ("checkpointing", "auto")]
        if config.dtype == "fp32" and (device.native_bf16 or device.kind == "cuda"):
            savings.append(("dtype", "bf16" if device.native_bf16 else "fp16"))
        if config.targets != ("none",):
            savings.append(("quant", "nf4"))
        if config.optimizer == "adamw":
            savings.append(("optimizer", "adamw8bit"))
        longest = max(len(row.ids) for step in self.steps for row in step)
        savings += [("max_length", n) for n in (2048, 512, 256, 128) if n < longest]
        changes: dict[str, Any] = {}
        for name, value in savings:
            if getattr(config, name) != value:
                changes[name] = value
                steps = [[cut(row, changes.get("max_length")) for row in s] for s in self.steps]
                plan, _ = replace(self, config=replace(config, **changes), steps=steps).choose()
                if plan.fits:
                    flags = " ".join(f"{flag(name)} {value}" for name, value in changes.items())
                    return f"With {flags} it needs {plan.peak / GIB:.1f} GiB, and fits."
        return "No setting makes it fit. Use a smaller model, or --shard over several devices."


def cut(example: Example, length: int | None) -> Example:
    return Example(example.ids[:length], [*example.trained[:length][:-1], True])
