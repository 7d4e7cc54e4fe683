"""The fastest way to split a step that fits the memory."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

from minilora.data.examples import Examples, Group
from minilora.system.memory import GIB
from minilora.training.memory import Footprint
from minilora.training.passes import BEST_PASS, split_into_passes
from minilora.training.schedule import Hyperparameters, step_indices

MARGIN = 1.1  # for what the estimate misses, such as a fragmented heap
HEAP_HOLES = 0.1 * GIB  # what a heap loses by keeping freed memory, which is faster
SMALLEST_PASS = 64
MOST_ANSWERS = {"cpu": 32, "cuda": 256, "mps": 64}  # how many rows are worth answering at once


class PassSetting(NamedTuple):
    micro_tokens: int
    checkpointing: bool


@dataclass(frozen=True)
class Plan:
    micro_tokens: int
    checkpointing: bool
    uses: dict[str, float]  # the bytes for each purpose
    limit: float
    answers_at_once: int = 1

    @property
    def peak(self) -> float:
        return sum(self.uses.values())

    @property
    def fits(self) -> bool:
        return self.peak * MARGIN <= self.limit

    @property
    def keeps_freed_memory(self) -> bool:
        return "heap" in self.uses


def heaviest_steps(examples: Examples, hyper: Hyperparameters) -> list[list[Group]]:
    """Among the first three epochs, the few steps with the most tokens, and the longest group's."""
    lengths = examples.group_lengths()
    count = min(hyper.steps, 3 * math.ceil(len(lengths) / hyper.batch_size))
    steps = [step_indices(hyper, len(lengths), step) for step in range(1, count + 1)]
    chosen = heapq.nlargest(8, steps, key=lambda step: sum(lengths[index] for index in step))
    chosen.append(max(steps, key=lambda step: max(lengths[index] for index in step)))
    return [[examples.group(index) for index in step] for step in chosen]


def candidates(
    footprint: Footprint, micro_tokens: int | str, checkpointing: str
) -> list[PassSetting]:
    """Fastest first. Checkpointing costs a second forward pass, and only tiny passes cost more."""
    best = BEST_PASS[footprint.device_kind]
    if footprint.device_kind == "cpu" and footprint.itemsize == 4:
        best = best * 3 // 4  # In fp32, a token takes twice the memory.
    if isinstance(micro_tokens, int):
        sizes = [micro_tokens]
    else:
        sizes = [best]
        while sizes[-1] // 2 >= SMALLEST_PASS:
            sizes.append(sizes[-1] // 2)
    modes = {"auto": (False, True), "on": (True,), "off": (False,)}[checkpointing]
    settings = [PassSetting(size, mode) for mode in modes for size in sizes]
    tiny = min(best // 4, 1024)
    return sorted(settings, key=lambda setting: setting.micro_tokens < tiny)


def answers_at_once(footprint: Footprint, room: float) -> int:
    assert footprint.generation is not None
    rows = min(footprint.generation.prompts, MOST_ANSWERS[footprint.device_kind])
    while rows > 1 and footprint.generation_bytes(rows) > room:
        rows //= 2
    return rows


def choose_plan(
    footprint: Footprint, shares: list[list[Group]], settings: list[PassSetting], limit: float
) -> Plan:
    """The first that fits, or else the smallest. A share is what one process takes of one step."""
    plans = []
    for micro_tokens, checkpointing in settings:
        activations = 0.0
        for share in shares:
            for groups in split_into_passes(share, micro_tokens):
                examples = [example for group in groups for example in group]
                activations = max(activations, footprint.pass_bytes(examples, checkpointing))
        uses = footprint.fixed | {"activations": activations}
        rows = 1
        if footprint.generation:
            # Generation runs between steps, so it takes over the memory of their activations.
            rows = answers_at_once(footprint, limit / MARGIN - sum(footprint.fixed.values()))
            uses["generation"] = max(0, footprint.generation_bytes(rows) - activations)
        # A heap that keeps freed memory can outgrow the plan by half, so it needs room to spare.
        if footprint.device_kind == "cpu" and 2 * (sum(uses.values()) + HEAP_HOLES) < limit:
            uses["heap"] = HEAP_HOLES
        plan = Plan(micro_tokens, checkpointing, uses, limit, rows)
        if plan.fits:
            return plan
        plans.append(plan)
    return min(plans, key=lambda plan: plan.peak)
