"""Attention straight on a flat batch's slots, with no row laid out again.

A slot's keys are the slots on its path. A tile is a stretch of slots that ask together: it reads
every key that any of them needs, and a mask hides from each those of the other rows.

    row 0   slots 0 1 2 3          keys   0 1 4 5 6
    row 1   slots 0 1 4 5       query 4   x x x . .      One tile serves rows 1 and 2.
    row 2   slots 0 1 6               5   x x x x .      Slots 0 and 1 asked once, with row 0.
                                      6   x x . . x

core/attention.py gets the same result from whole rows.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 128  # how many queries our own kernel takes at once
MASKED_TILE = 512  # the same for torch's kernels
LONG_PREFIX = 128  # Repeating a shorter one costs less than the masks that tiles need.


@dataclass
class Tile:
    start: int  # Its queries are the slots from `start` up to `end`.
    end: int
    paths: list[list[int]]  # the rows that it serves, each up to its last query here
    keys: set[int]

    @property
    def queries(self) -> int:
        return self.end - self.start

    @property
    def scores(self) -> int:
        return self.queries * len(self.keys)

    @property
    def is_whole_row(self) -> bool:
        return len(self.paths) == 1 and self.queries == len(self.keys)

    def key_ranges(self) -> list[slice]:
        """Keys lie in a few unbroken ranges, which are quicker to copy than single slots."""
        ranges = []
        numbered = enumerate(sorted(self.keys))
        for _, pairs in groupby(numbered, key=lambda pair: pair[1] - pair[0]):
            slots = [slot for _, slot in pairs]
            ranges.append(slice(slots[0], slots[-1] + 1))
        return ranges

    def unseen(self) -> Tensor:
        """[queries, last keys]: which keys are hidden. Every query sees the keys before these."""
        keys = sorted(self.keys)
        by_all = set(self.paths[0]).intersection(*self.paths[1:])
        first = next(n for n, key in enumerate(keys) if key >= self.start or key not in by_all)
        last_keys = torch.tensor(keys[first:], device="cpu")
        hidden = []
        start = self.start
        for path in self.paths:
            queries = torch.arange(start, path[-1] + 1, device="cpu")
            on_path = torch.isin(last_keys, torch.tensor(path, device="cpu"))
            in_future = last_keys > queries[:, None]  # Along a path, slot numbers only rise.
            hidden.append(in_future | ~on_path)
            start = path[-1] + 1
        return torch.cat(hidden)


class KernelCall(NamedTuple):
    """A tile as a kernel takes it."""

    queries: slice
    keys: list[slice]
    mask: Tensor | None  # None for a whole row, which is plainly causal


def gather(x: Tensor, keys: list[slice]) -> Tensor:
    """[heads, slots, head_dim] -> [heads, keys, head_dim]."""
    if len(keys) == 1:
        return x[:, keys[0]]
    return torch.cat([x[:, some] for some in keys], dim=1)


def mostly_shared(paths: list[list[int]]) -> bool:
    """Whether whole rows would repeat so many queries that torch's kernels should take tiles."""
    slots = 1 + max(path[-1] for path in paths)
    repeated = sum(len(path) for path in paths) - slots
    return repeated > max(slots, LONG_PREFIX * (len(paths) - 1))


def cut_tiles(paths: list[list[int]], own_kernel: bool, start: int = 0) -> Iterator[Tile]:
    """Tiles in which each slot from `start` on asks once."""
    size = TILE if own_kernel else MASKED_TILE
    cost_of_a_call = size * size // 3  # counted in scores
    last = None  # It is held back, since the next tile may join it.
    for path in paths:
        position = bisect_left(path, start)  # The slots before this one have asked already.
        while position < len(path):
            stop = position + size
            if position == 0 and not own_kernel:
                stop = len(path)  # torch's kernels are fastest on a whole row, which needs no mask.
            seen = path[:stop]
            tile = Tile(start, seen[-1] + 1, [seen], set(seen))
            if last:
                joined = Tile(last.start, tile.end, [*last.paths, seen], last.keys | tile.keys)
                apart = last.scores + tile.scores + cost_of_a_call
                if joined.queries <= size and joined.scores <= apart:
                    tile = joined
                else:
                    yield last
            last = tile
            start = tile.end
            position = stop
    if last:
        yield last
