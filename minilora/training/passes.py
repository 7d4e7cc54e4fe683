"""A step's examples are split into passes, each small enough for one forward and backward.

A pass is measured in slots, so a prefix that its rows share counts once.
"""

from bisect import bisect
from collections.abc import Sequence

from ..core.batch import Group, common_length, input_ids

# The largest pass worth making. Beyond it, a pass takes more memory and is hardly faster.
BEST_PASS = {"cpu": 1024, "cuda": 16384, "mps": 4096}
MOST_GROWTH = 16  # how many times larger a pass may be for the sake of a shared prefix


def tokens_in(group: Group) -> int:
    return sum(len(example.ids) for example in group)


def added_slots(group: Group, before: Group) -> int:
    """How many slots a group adds to a pass that holds the group `before` it."""
    present = [input_ids(example) for example in before]
    slots = 0
    for example in group:
        row = input_ids(example)
        slots += len(row) - max((common_length(row, other) for other in present), default=0)
        present.append(row)
    return slots


def slots_in(one_pass: Sequence[Group]) -> int:
    return sum(map(added_slots, one_pass, [[], *one_pass]))


def split_into_passes(groups: Sequence[Group], most_slots: int) -> list[list[Group]]:
    """As few passes as can be, of like size. A group of more than `most_slots` goes alone."""
    groups = sorted(groups)  # Sorting by token ids brings together those that share a prefix.
    alone = [added_slots(group, []) for group in groups]
    added = list(map(added_slots, groups, [[], *groups]))

    def filled_to(limit: int) -> list[list[Group]]:
        passes: list[list[Group]] = []
        slots = 0
        for index, group in enumerate(groups):
            slots += added[index]
            if slots > limit or not passes:
                passes.append([])
                slots = alone[index]
            passes[-1].append(group)
        return passes

    # The largest pass sets the peak memory, so we take the lowest limit that needs no more passes.
    fewest = len(filled_to(most_slots))
    lowest = bisect(range(most_slots), False, key=lambda limit: len(filled_to(limit)) <= fewest)
    return filled_to(lowest)


def largest_useful_pass(steps: list[list[Group]], usual: int) -> int:
    """Every pass computes its prefix again. So a long one is worth passes larger than `usual`."""

    def all_slots(size: int) -> int:
        return sum(slots_in(one) for step in steps for one in split_into_passes(step, size))

    fewest = all_slots(MOST_GROWTH * usual)
    size = usual
    while all_slots(size) > 1.1 * fewest:
        size *= 2
    return size
