"""A step's examples are split into passes, each small enough for one forward and backward."""

import math
from collections.abc import Sequence

from minilora.data.examples import Group

# The largest pass worth making. Beyond it, a pass takes more memory and is hardly faster.
BEST_PASS = {"cpu": 1024, "cuda": 16384, "mps": 4096}


def tokens_in(group: Group) -> int:
    return sum(len(example.ids) for example in group)


def split_into_passes(groups: Sequence[Group], most_tokens: int) -> list[list[Group]]:
    """The passes come out about equally large. A group of more than `most_tokens` goes alone."""
    passes: list[list[Group]] = []
    tokens_left = sum(tokens_in(group) for group in groups)
    size = 0
    goal = 0.0
    # Sorting by token ids brings together the examples that share a prefix.
    for group in sorted(groups):
        tokens = tokens_in(group)
        if size >= goal or size + tokens > most_tokens:
            passes.append([])
            size = 0
            passes_left = math.ceil(tokens_left / most_tokens)
            goal = tokens_left / passes_left
        passes[-1].append(group)
        size += tokens
        tokens_left -= tokens
    return passes
