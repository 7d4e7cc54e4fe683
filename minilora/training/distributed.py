"""Summing over the processes of a run: one, or several under torchrun.

Every rank knows every step's examples, so it picks its own share without asking the others. All
that trains is replicated, and one all-reduce a step sums the gradients.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..core.batch import Example, Group
from .passes import split_into_passes, tokens_in

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    sharded: bool = False

    @property
    def first(self) -> bool:
        """The only process that writes and prints."""
        return self.rank == 0

    def shares(self, groups: Sequence[Group]) -> list[list[Group]]:
        """Each rank's groups. The longest one that is left goes to the rank with fewest tokens."""
        shares: list[list[Group]] = [[] for _ in range(self.size)]
        tokens = [0] * self.size
        for group in sorted(groups, key=tokens_in, reverse=True):
            rank = tokens.index(min(tokens))
            shares[rank].append(group)
            tokens[rank] += tokens_in(group)
        return shares

    def passes(self, groups: Sequence[Group], most_slots: int) -> list[tuple[list[Example], int]]:
        """This rank's passes, each with its weight in the loss: 1, or 0 for a filler."""
        by_rank = [split_into_passes(share, most_slots) for share in self.shares(groups)]
        passes = [(list(chain(*one_pass)), 1) for one_pass in by_rank[self.rank]]
        if self.sharded:
            # Sharded ranks fetch each layer together, so all of them must make as many passes.
            missing = max(len(others) for others in by_rank) - len(passes)
            passes += [(min(groups, key=tokens_in, default=[]), 0)] * missing
        return passes

    def sum_figures(self, figures: dict[str, Tensor]) -> dict[str, float]:
        """A rank that had no examples has no figures, so they are matched by name."""
        own = {name: value.item() for name, value in figures.items()}
        totals: Any = Counter()
        for of_one_rank in self.gather(own):
            totals.update(of_one_rank)  # A Counter adds.
        return dict(totals)

    def sum_gradients(self, params: Sequence[nn.Parameter]) -> None:
        if self.size == 1:
            return
        grads = [torch.zeros_like(param) if param.grad is None else param.grad for param in params]
        flat = torch.cat([grad.flatten().float() for grad in grads])
        dist.all_reduce(flat)
        sums = flat.split([param.numel() for param in params])
        for param, grad in zip(params, sums, strict=True):
            param.grad = grad.view_as(param).to(param.dtype)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        box: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]


ALONE = World()
