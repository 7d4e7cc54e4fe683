"""Examples -> steps -> passes -> flat batches in which a shared prefix appears once."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from minilora.attention import Rows
from minilora.data.examples import Example
from minilora.device import on_device
from minilora.messages import InputError

# The largest pass worth making. Beyond it a pass takes more memory and is hardly faster.
BEST_PASS = {"cpu": 1024, "cuda": 16384, "mps": 4096}


@dataclass
class Batch:
    ids: Tensor  # [tokens], with no padding
    rows: Rows
    slots: Tensor  # [targets]: whose output predicts each target. One slot can have several.
    targets: Tensor  # [targets], example after example
    counts: list[int]  # how many targets each example has


def share_prefixes(rows: Sequence[list[int]]) -> tuple[list[int], list[list[int]]]:
    """Each distinct prefix gets one slot. Returns the slots' token ids, and each row's slots."""
    trie: dict[tuple[int, int], int] = {}  # (parent slot, token id) -> slot
    paths = []
    for row in rows:
        slot = -1
        paths.append([slot := trie.setdefault((slot, token), len(trie)) for token in row])
    return [token for _, token in trie], paths


def inputs(example: Example) -> list[int]:
    """The tokens before the last target. Nothing from there on is used to predict anything."""
    return example.ids[: len(example.ids) - 1 - example.trained[::-1].index(True)]


def make_batch(examples: Sequence[Example], device: torch.device | str = "cpu") -> Batch:
    if not examples or not all(len(ids) == len(t) and any(t) and not t[0] for ids, t in examples):
        raise InputError(
            "make_batch needs one or more examples. In each, `trained` must be as long as `ids`, "
            "start with False, and hold a True."
        )
    ids, paths = share_prefixes([inputs(example) for example in examples])
    slots, targets, counts = [], [], []
    for example, path in zip(examples, paths, strict=True):
        places = [i for i in range(1, len(path) + 1) if example.trained[i]]
        slots += [path[i - 1] for i in places]
        targets += [example.ids[i] for i in places]
        counts.append(len(places))
    rows = Rows(paths, device)
    return Batch(
        on_device(ids, device), rows, on_device(slots, device), on_device(targets, device), counts
    )


def passes(examples: Sequence[Example], tokens: int) -> list[list[Example]]:
    """Split into passes of at most `tokens` tokens, a longer row going alone.

    Sorting keeps rows that share a prefix together, and the passes come out about equally large.
    """
    left = sum(len(example.ids) for example in examples)
    result: list[list[Example]] = []
    size = goal = 0.0
    for example in sorted(examples):
        if size >= goal or size + len(example.ids) > tokens:
            result.append([])
            size, goal = 0, left / math.ceil(left / tokens)
        result[-1].append(example)
        size, left = size + len(example.ids), left - len(example.ids)
    return result


@lru_cache(maxsize=1)
def epoch_order(count: int, seed: int | None, epoch: int) -> list[int]:
    order = list(range(count))
    if seed is not None:
        random.Random(f"{seed} {epoch}").shuffle(order)
    return order


def step_indices(count: int, batch_size: int, seed: int | None, step: int) -> list[int]:
    """The examples of a step (from 1). A pure function, so resuming needs no iterator state."""
    epoch, place = divmod(step - 1, math.ceil(count / batch_size))
    return epoch_order(count, seed, epoch)[place * batch_size : (place + 1) * batch_size]
