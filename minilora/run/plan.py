"""The fastest way to split a step that fits the memory, and what to do if it does not after all."""

import math
from bisect import bisect
from copy import copy
from functools import cache, partial
from itertools import chain, product
from typing import Any

import torch

from minilora.core.batch import Example, Group
from minilora.core.device import DTYPES, Device, choose_dtype
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.models.decoder import Decoder
from minilora.options.config import Config
from minilora.run.describe import Description
from minilora.run.evaluation import Scoring
from minilora.run.memory import Footprint
from minilora.system.disk import Json
from minilora.system.memory import GIB, empty_cache, is_out_of_memory
from minilora.system.terminal import chose, note
from minilora.training import loop
from minilora.training.distributed import World
from minilora.training.loop import TrainState
from minilora.training.objective import Objective
from minilora.training.passes import BEST_PASS, largest_useful_pass, slots_in, split_into_passes
from minilora.training.schedule import Hyperparameters, step_groups

MARGIN = 1.1  # for what the estimate misses, such as a fragmented heap
KERNEL_CACHE = 0.12 * GIB  # the code that oneDNN keeps, once passes come in many shapes
SMALLEST_PASS = 64
MOST_ANSWERS = {"cpu": 32, "cuda": 256, "mps": 64}  # how many rows are worth answering at once
# What a pass costs in itself, counted in slots. On a CPU, passes of 512 are 13% slower than 1,024.
COST_OF_A_PASS = {"cpu": 150, "cuda": 300, "mps": 300}
COST_OF_RECOMPUTING = 0.35  # the time that checkpointing every layer adds


class Plan:
    """It is made from a model that has no weights yet, and from the run's heaviest steps."""

    micro_tokens: int
    recomputed: int  # how many of the layers are
    uses: dict[str, float]  # the bytes for each purpose
    answers_at_once: int

    def __init__(
        self, footprint: Footprint, shares: list[list[Group]], scoring: Scoring | None, limit: float
    ) -> None:
        """A share is what one process takes of a step."""
        self.footprint = footprint
        self.shares = shares
        self.scoring = scoring
        self.limit = limit
        self.layers = len(footprint.kept)

    @property
    def peak(self) -> float:
        return sum(self.uses.values())

    @property
    def fits(self) -> bool:
        return self.peak * MARGIN <= self.limit

    def choose(
        self, micro_tokens: int | str, checkpointing: float | str, length: int | None = None
    ) -> bool:
        """Become the fastest plan that fits, or else the smallest. Rows are cut at any `length`."""
        kind = self.footprint.kind
        shares = [[[cut(one, length) for one in group] for group in share] for share in self.shares]
        if isinstance(checkpointing, str):
            counts: Any = {"auto": range(self.layers + 1), "on": [self.layers], "off": [0]}[
                checkpointing
            ]
        else:
            counts = [round(checkpointing * self.layers)]
        if isinstance(micro_tokens, int):
            sizes = [micro_tokens]
        else:
            is_heavy = kind == "cpu" and self.footprint.model.dtype == torch.float32
            sizes = [largest_useful_pass(shares, 768 if is_heavy else BEST_PASS[kind])]
            while sizes[-1] // 2 >= SMALLEST_PASS:
                sizes.append(sizes[-1] // 2)

        @cache
        def passes_of(size: int) -> list[list[Group]]:
            return [one for share in shares for one in split_into_passes(share, size)]

        @cache
        def work(size: int) -> int:
            return sum(slots_in(one) + COST_OF_A_PASS[kind] for one in passes_of(size))

        @cache
        def memories(size: int) -> list[tuple[list[float], float]]:
            return [self.footprint.of_pass(list(chain(*one))) for one in passes_of(size)]

        def fits(size: int, recomputed: int) -> bool:
            self.micro_tokens = size
            self.recomputed = recomputed
            self.count_uses(memories(size), length)
            return self.fits

        def time(choice: tuple[int, int]) -> float:
            size, recomputed = choice
            return work(size) * (1 + COST_OF_RECOMPUTING * recomputed / self.layers)

        if fits(sizes[0], counts[0]):  # Usually the fastest fits, and no other needs to be counted.
            return True
        return any(fits(*choice) for choice in sorted(product(sizes, counts), key=time))

    def count_uses(self, passes: list[tuple[list[float], float]], length: int | None) -> None:
        footprint = self.footprint
        activations = max(totals[self.recomputed] for totals, _ in passes)
        self.uses = footprint.fixed | {"activations": activations}
        if self.scoring:
            # Generation runs between steps, so it takes over the memory of their activations.
            questions, _, new_tokens = self.scoring
            prompt = max(len(question.prompt_ids[:length]) for question in questions)
            of_a_row = footprint.of_answering(prompt, new_tokens)
            room = self.limit / MARGIN - sum(footprint.fixed.values())
            self.answers_at_once = int(
                max(1, min(len(questions), MOST_ANSWERS[footprint.kind], room / of_a_row))
            )
            self.uses["generation"] = max(0, self.answers_at_once * of_a_row - activations)
        if footprint.kind == "cpu":
            if len({totals[-1] for totals, _ in passes}) > 4:
                self.uses["overhead"] += KERNEL_CACHE
            # What a heap that keeps freed memory cannot reuse. It is a fit to measured peaks.
            holes = 0.32 * math.sqrt(activations * GIB) + footprint.holes
            holes += max(of_scores for _, of_scores in passes)
            # The holes vary from run to run, so keeping freed memory needs room to spare. With
            # checkpointing, they would take back much of what it saves.
            if 2 * (self.peak + holes) < self.limit and not self.recomputed:
                self.uses["heap"] = holes


def cut(example: Example, length: int | None) -> Example:
    trained = example.trained[:length]
    return Example(example.ids[:length], [*trained[:-1], True])


def plan_memory(
    model: Decoder,
    description: Description,
    training: Examples,
    held_out: Examples,
    hyper: Hyperparameters,
    scoring: Scoring | None,
    device: Device,
    world: World,
) -> Plan:
    """A plan that has yet to choose."""
    config = description.config
    footprint = Footprint(
        model, device.kind, DTYPES[config.master_dtype], str(config.quant), config.optimizer, world
    )
    if config.add_tokens or config.tokenizer:
        footprint.train_tokens()
    if description.plugins.objective:  # It may ask for logits.
        footprint.whole_logits = True
    shares = [share for step in heaviest_steps(training, hyper) for share in world.shares(step)]
    lengths = group_lengths(held_out)
    if lengths and not config.max_length:  # Then nothing else keeps a held-out row within reach.
        shares.append([held_out[lengths.index(max(lengths))]])
    return Plan(
        footprint, shares, scoring, config.max_memory * GIB if config.max_memory else device.memory
    )


def group_lengths(examples: Examples) -> list[int]:
    return [sum(len(record.ids) for record in group) for group in examples.groups]


def heaviest_steps(examples: Examples, hyper: Hyperparameters) -> list[list[Group]]:
    """The steps of the first three epochs that may have the largest pass."""
    lengths = group_lengths(examples)
    count = min(hyper.steps, 3 * math.ceil(len(lengths) / hyper.batch_size))
    steps = [step_groups(range(len(lengths)), hyper, step) for step in range(1, count + 1)]
    steps.sort(key=lambda step: sum(lengths[index] for index in step), reverse=True)
    # A lighter step may fill one pass where a heavy one is split in two, so some of those count.
    chosen = steps[:4] + steps[4 :: 1 + len(steps) // 12]
    chosen.append(max(steps, key=lambda step: max(lengths[index] for index in step)))
    return [[examples[index] for index in step] for step in chosen]


def choose_split(plan: Plan, config: Config, earlier: tuple[int, float] | None) -> None:
    """A resumed run keeps its `earlier` split while that fits, and so rounds as it did before."""
    asked = (config.micro_tokens, config.checkpointing)
    if earlier and asked == ("auto", "auto") and plan.choose(*earlier):
        reason = "as before the resume"
    elif plan.choose(*asked):
        reason = f"the fastest that fits {plan.limit / GIB:.1f} GiB"
    else:
        reason = "the smallest possible"
    chose("micro-tokens", plan.micro_tokens, reason if config.micro_tokens == "auto" else "as set")
    mode = {0: "off", plan.layers: "on"}.get(
        plan.recomputed, f"{plan.recomputed} of {plan.layers} layers"
    )
    chose("checkpointing", mode, reason if config.checkpointing == "auto" else "as set")
    if plan.scoring:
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


def check_fits(plan: Plan, description: Description, device: Device) -> None:
    if plan.fits:
        return
    config = description.config
    model = plan.footprint.model
    may_quantise = not (
        config.unfreeze or config.compile or description.architecture.get("quantization_config")
    )
    would_help = {
        "--micro-tokens auto": config.micro_tokens != "auto",
        "--checkpointing auto": config.checkpointing == "off",
        "--dtype auto": choose_dtype(device, "auto", config.master_dtype, model.FITS_FP16)[
            0
        ].itemsize
        < model.dtype.itemsize,
        "--quant nf4": may_quantise and config.quant not in ("nf4", "fp4"),
        "--optimizer adamw8bit": config.optimizer == "adamw"
        and device.kind != "mps"
        and not description.plugins.optimizer,
        "a lower --max-new-tokens": plan.uses.get("generation"),
        "a lower --max-length": True,
    }
    source = "--max-memory" if config.max_memory else "what is free; --max-memory overrides that"
    raise InputError(
        f"This run needs about {plan.peak / GIB:.1f} GiB and a margin, but has "
        f"{plan.limit / GIB:.1f} GiB ({source}). In a new run, try "
        f"{', '.join(filter(would_help.get, would_help))}, or a smaller model."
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
