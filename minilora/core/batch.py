"""A batch is flat: one list of tokens with no padding, in which a shared prefix appears once.

In a causal model, a token's state depends only on the tokens before it. So rows that start alike
have the same states there, and each distinct prefix needs only one slot in the batch:

    row 0   Be brief Hi  Hello     slots 0 1 2 3
    row 1   Be brief Bye Later     slots 0 1 4 5     ids = [Be, brief, Hi, Hello, Bye, Later]

Autograd adds up the gradients that reach a shared slot, so the result is exact.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from .attention import Rows
from .device import on_device, rounded_up


class Example(NamedTuple):
    ids: list[int]
    trained: list[bool]  # whether each token is a target; the first never is


Group = list[Example]  # examples that stay side by side in one pass, as the two of a pair do


@dataclass
class Batch:
    ids: Tensor  # [tokens], the token in each slot
    rows: Rows  # which slots make up each example
    slots: Tensor  # [targets], the slot that predicts each target; one slot can have several
    targets: Tensor  # [targets], example after example
    counts: list[int]  # how many targets each example has
    examples: Sequence[Example]


def share_prefixes(rows: Sequence[list[int]]) -> tuple[list[int], list[list[int]]]:
    """The token in each slot, and each row's path through the slots."""
    paths = []
    # This is a trie. Two tokens share a slot if they are the same and follow the same slot.
    slot_of: dict[tuple[int | None, int], int] = {}
    for row in rows:
        path = []
        previous = None
        for token in row:
            previous = slot_of.setdefault((previous, token), len(slot_of))
            path.append(previous)
        paths.append(path)
    return [token for _, token in slot_of], paths


def flatten(rows: Sequence[list[int]], device: torch.device | str) -> tuple[Tensor, Rows]:
    """What a model takes: the token in each slot, and which slots make up each row."""
    ids, paths = share_prefixes(rows)
    ids += [0] * (rounded_up(len(ids), device) - len(ids))  # Only on a Mac does this add any.
    return on_device(ids, device), Rows(paths, device, len(ids))


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens the two start with alike."""
    alike = map(operator.eq, first, second)
    return sum(takewhile(bool, alike))


def input_ids(example: Example) -> list[int]:
    """The tokens before the last target. Nothing from there on is used to predict anything."""
    untrained_at_end = example.trained[::-1].index(True)
    last_target = len(example.ids) - 1 - untrained_at_end
    return example.ids[:last_target]


def make_batch(examples: Sequence[Example], device: torch.device | str = "cpu") -> Batch:
    if not examples or not all(is_valid(example) for example in examples):
        raise InputError(
            "make_batch needs one or more examples. In each, `trained` must be as long as `ids`, "
            "start with False, and hold a True."
        )
    ids, rows = flatten([input_ids(example) for example in examples], device)
    slots: list[int] = []
    targets: list[int] = []
    for example, path in zip(examples, rows.paths, strict=True):
        slots += compress(path, example.trained[1:])  # Each token predicts the next one.
        targets += compress(example.ids, example.trained)
    counts = [sum(example.trained) for example in examples]
    return Batch(ids, rows, on_device(slots, device), on_device(targets, device), counts, examples)


def is_valid(example: Example) -> bool:
    trained = example.trained
    return len(example.ids) == len(trained) and any(trained) and not trained[0]
