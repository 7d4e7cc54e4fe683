"""The fastest way to split a step that fits the memory, and what to do if it does not after all."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from copy import copy
from functools import cache, partial
from heapq import nlargest
from itertools import chain
from typing import Any

import torch

from minilora.core.batch import Example, Group
from minilora.core.device import Device
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.models.decoder import Decoder
from minilora.options.config import Config
from minilora.run.describe import Description
from minilora.run.evaluation import plan_scoring
from minilora.run.memory import Footprint
from minilora.system.disk import Json
from minilora.system.memory import GIB, empty_cache, is_out_of_memory
from minilora.system.terminal import chose, note
from minilora.training import loop
from minilora.training.distributed import World
from minilora.training.loop import TrainState
from minilora.training.objective import Objective
from minilora.training.passes import (
    BEST_PASS,
    largest_useful_pass,
    slots_in,
    split_into_passes,
    tokens_in,
)
from minilora.training.schedule import Hyperparameters, step_groups

MARGIN = 1.1  # for what the estimate misses, such as a fragmented heap
ROOM_FOR_HOLES = 1.5  # how many times its plan a run must be allowed, to keep what it frees
KERNEL_CACHE = 0.12 * GIB  # the code that oneDNN keeps, once passes come in many shapes
SMALLEST_PASS = 64
MOST_ANSWERS = {"cpu": 32, "cuda": 256, "mps": 64}  # how many rows are worth answering at once
# What a pass costs in itself, counted in slots. On a CPU, passes of 512 are 13% slower than 1,024.
COST_OF_A_PASS = {"cpu": 150, "cuda": 300, "mps": 300}
SHARE_RECOMPUTED: dict[Any, Any] = {"on": 1, "off": 0}
COST_OF_RECOMPUTING = 0.35  # the time that checkpointing every layer adds


class Plan:
    """It is made from a model that has no weights yet, and from the run's heaviest steps."""

    micro_tokens: int
    recomputed: int  # how many of the layers are
    uses: dict[str, float]  # the bytes for each purpose
    answers_at_once = Config.batch_size

    def __init__(
        self,
        model: Decoder,
        description: Description,
        training: Examples,
        held_out: Examples,
        hyper: Hyperparameters,
        device: Device,
        world: World,
    ) -> None:
        config = description.config
        self.description = description
        self.limit = config.max_memory * GIB if config.max_memory else device.memory
        self.layers = len(model.layers)
        self.scoring = plan_scoring(held_out, description)
        self.footprint = Footprint(model, device.kind, description, world)
        if description.plugins.objective or (config.samples and config.temperature != 1):
            self.footprint.whole_logits = True  # Its loss may ask for logits.
        steps: Any = heaviest_steps(training, hyper)
        self.asked: list[Sequence[int]] = []  # prompts that the model answers
        self.new_tokens: Any = config.max_new_tokens
        if self.scoring:
            self.asked = [question.prompt_ids for question in self.scoring.questions]
            self.new_tokens = self.scoring.max_new_tokens
        if config.samples:
            longest = nlargest(hyper.batch_size, training, key=tokens_in) * config.samples
            self.asked += [prompt.ids for (prompt,) in longest]
            steps = rollouts(longest, min(self.new_tokens, model.sizes.positions))
        # A share is what one process takes of a step.
        self.shares = [share for step in steps for share in world.shares(step)]
        if held_out and not config.max_length:  # Then nothing else keeps those rows within reach.
            self.shares.append([max(held_out, key=tokens_in)])
        self.is_cpu_fp32 = device.kind == "cpu" and model.dtype == torch.float32
        self.two_rows = self.is_cpu_fp32 and two_rows(model, config, training)

    @property
    def peak(self) -> float:
        return sum(self.uses.values())

    @property
    def fits(self) -> bool:
        return self.peak * MARGIN <= self.limit

    @property
    def keeps_freed_memory(self) -> bool:
        """That is faster. But a heap always has some holes, so it needs room to spare."""
        # Whole scores, and whatever a custom layer makes of a quantised weight, leave many.
        is_custom = self.description.plugins.layer and self.description.config.quant != "none"
        # With checkpointing, they would take back much of what that saves.
        has_many = is_custom or self.footprint.model.pattern.kernel == "math" or self.recomputed
        return ROOM_FOR_HOLES * self.peak < self.limit and not has_many

    @property
    def two_at_once(self) -> bool:
        """It follows from the split, so a resumed run rounds as it did before."""
        return self.micro_tokens == self.two_rows and not self.recomputed

    def choose(
        self, micro_tokens: int | str, checkpointing: float | str, length: int | None = None
    ) -> bool:
        """Become the fastest plan that fits, or else the smallest. Rows are cut at any `length`."""
        kind = self.footprint.kind
        shares = [[[cut(one, length) for one in group] for group in share] for share in self.shares]
        counts: Sequence[int] = range(self.layers + 1)  # of layers to recompute
        if checkpointing != "auto":
            share = SHARE_RECOMPUTED.get(checkpointing, checkpointing)
            counts = [round(share * self.layers)]
        if isinstance(micro_tokens, int):
            sizes = [micro_tokens]
        else:
            sizes = [largest_useful_pass(shares, 768 if self.is_cpu_fp32 else BEST_PASS[kind])]
            while sizes[-1] // 2 >= SMALLEST_PASS:
                sizes.append(sizes[-1] // 2)

        @cache
        def passes_of(size: int) -> list[list[Group]]:
            return [one for share in shares for one in split_into_passes(share, size)]

        @cache
        def memories(size: int) -> list[list[float]]:
            return [self.footprint.of_pass(list(chain(*one))) for one in passes_of(size)]

        def fits(size: int, recomputed: int) -> bool:
            self.micro_tokens = size
            self.recomputed = recomputed
            self.count_uses(memories(size), length)
            return self.fits

        # Two rows may take twice the memory, so they are only for a run that has room to spare.
        may_pair = micro_tokens == "auto" and self.two_rows
        if may_pair and fits(self.two_rows, counts[0]) and self.keeps_freed_memory:
            return True
        if fits(sizes[0], counts[0]):  # Usually the fastest fits, and no other needs to be counted.
            return True
        times = {}
        for size in sizes:
            work = sum(slots_in(one) + COST_OF_A_PASS[kind] for one in passes_of(size))
            for count in counts:
                times[size, count] = work * (1 + COST_OF_RECOMPUTING * count / self.layers)
        return any(fits(*choice) for choice in sorted(times, key=lambda choice: times[choice]))

    def count_uses(self, passes: list[list[float]], length: int | None) -> None:
        footprint = self.footprint
        activations = max(totals[self.recomputed] for totals in passes)
        self.uses = footprint.fixed | {"activations": activations}
        if self.asked:
            # Generation runs between steps, so it takes over the memory of their activations.
            prompt = max(len(ids[:length]) for ids in self.asked)
            of_a_row = footprint.of_answering(prompt, self.new_tokens)
            room = self.limit / MARGIN - sum(footprint.fixed.values())
            most = min(len(self.asked), MOST_ANSWERS[footprint.kind], room / of_a_row)
            self.answers_at_once = max(1, int(most))
            self.uses["generation"] = max(0, self.answers_at_once * of_a_row - activations)
        if footprint.kind == "cpu" and len({totals[-1] for totals in passes}) > 4:
            self.uses["overhead"] += KERNEL_CACHE


def two_rows(model: Decoder, config: Config, training: Examples) -> int:
    """The slots of two rows, if it is faster to give each its own thread, or else 0.

    That takes a narrow model, and plain text in blocks of one length. A plug-in need not be safe
    in two threads, and a whole weight's gradient is too large to be held for each row.
    """
    length = max(training.lengths())
    is_text = training.trained_tokens() > 0.95 * length * len(training.records)
    suits = model.sizes.hidden <= 1024 and 256 <= length <= 1024 and config.batch_size > 1
    is_usual = config.objective == "sft" and not (
        config.plugins or config.dropout or config.unfreeze or config.compile or config.shard
    )
    return 2 * length if is_text and suits and is_usual and torch.get_num_threads() % 2 == 0 else 0


def cut(example: Example, length: int | None) -> Example:
    trained = example.trained[:length]
    return Example(example.ids[:length], [*trained[:-1], True])


def heaviest_steps(examples: Examples, hyper: Hyperparameters) -> list[list[Group]]:
    """The steps of the first three epochs that may have the largest pass."""
    lengths = [sum(len(record.ids) for record in group) for group in examples.groups]
    count = min(hyper.steps, 3 * math.ceil(len(lengths) / hyper.batch_size))
    steps = [step_groups(range(len(lengths)), hyper, step) for step in range(1, count + 1)]
    steps.sort(key=lambda step: sum(lengths[index] for index in step), reverse=True)
    # A lighter step may fill one pass where a heavy one is split in two, so some of those count.
    chosen = steps[:4] + steps[4 :: 1 + len(steps) // 12]
    chosen.append(max(steps, key=lambda step: max(lengths[index] for index in step)))
    return [[examples[index] for index in step] for step in chosen]


def rollouts(prompts: list[Group], new_tokens: int) -> Iterator[list[Group]]:
    """Steps whose answers all differ. Short ones count too, since they may fill a pass better."""
    for length in range(new_tokens, 0, -1 - new_tokens // 8):
        yield [
            [Example(ids + [number] * length, trained + [True] * length)]
            for number, [(ids, trained)] in enumerate(prompts)
        ]


def choose_split(plan: Plan, earlier: tuple[int, float] | None) -> None:
    """A resumed run keeps its `earlier` split while that fits, and so rounds as it did before."""
    config = plan.description.config
    asked = (config.micro_tokens, config.checkpointing)
    if earlier and asked == ("auto", "auto") and plan.choose(*earlier):
        reason = "as before the resume"
    elif plan.choose(*asked):
        reason = f"the fastest that fits {plan.limit / GIB:.1f} GiB"
    else:
        reason = "the smallest possible"
    chose("micro-tokens", plan.micro_tokens, reason if config.micro_tokens == "auto" else "as set")
    layers = f"{plan.recomputed} of {plan.layers} layers"
    chose("checkpointing", layers, reason if config.checkpointing == "auto" else "as set")
    if plan.two_at_once:
        chose("threads", "half for each of two rows", "that is faster on blocks of plain text")
    if plan.asked:
        chose("answering", f"{plan.answers_at_once} rows at once", "as many as fit between steps")
    uses = ", ".join(f"{name} {size / GIB:.2f}" for name, size in plan.uses.items())
    chose("memory", f"about {plan.peak / GIB:.2f} GiB", uses)


def most_to_skip(rows: int) -> int:
    """With more of its rows skipped for their length, a file would teach something else."""
    return max(1, rows // 20)


def length_that_fits(plan: Plan, config: Config, lengths: list[int]) -> int | None:
    """The most tokens that a row may have, if only a few of these rows have more."""
    longest = sorted(lengths, reverse=True)[: 1 + most_to_skip(len(lengths))]
    fits = partial(copy(plan).choose, config.micro_tokens, config.checkpointing)
    skipped = bisect(longest, False, key=fits)
    return longest[skipped] if skipped < len(longest) else None


def check_fits(plan: Plan) -> None:
    if plan.fits:
        return
    remedies = "--dtype auto, --micro-tokens auto, --checkpointing auto, "
    if plan.description.may_quantise:
        remedies += "--quant nf4, "
    if not (plan.footprint.kind == "mps" or plan.description.plugins.optimizer):
        remedies += "--optimizer adamw8bit, "
    raise InputError(
        f"This run needs about {plan.peak / GIB:.1f} GiB and a margin, but has "
        f"{plan.limit / GIB:.1f} GiB (what is free, or --max-memory). In a new run, try {remedies}"
        "a lower --max-length or --max-new-tokens, whichever this one lacks, or a smaller model."
    )


def step_within_memory(
    state: TrainState,
    groups: list[Group],
    hyper: Hyperparameters,
    objective: Objective,
    world: World,
) -> Json:
    """The plan is an estimate. A step that runs out of memory anyway is redone in less."""
    done = state.step
    while True:
        try:
            return loop.train_step(state, groups, hyper, objective, world)
        except (RuntimeError, MemoryError) as error:
            # Sharded processes would be left waiting in the middle of the pass.
            if not is_out_of_memory(error) or state.step != done or world.sharded:
                raise
        empty_cache(state.model.device.type)  # Only out here is the failed pass freed.
        passes = split_into_passes(world.shares(groups)[world.rank], state.micro_tokens)
        divisible = [slots_in(one_pass) for one_pass in passes if len(one_pass) > 1]
        if divisible and state.micro_tokens > 1:
            state.micro_tokens = max(1, max(divisible) // 2)
            note(f"Out of memory, so the step is redone in passes of {state.micro_tokens} tokens.")
        elif state.model.checkpointing < 1:
            state.model.checkpointing = True
            note("Out of memory, so the step is redone with checkpointing.")
        else:
            raise MemoryError
