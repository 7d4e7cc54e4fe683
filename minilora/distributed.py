"""The processes of a run: one, or several under torchrun. They start, sum and stop together.

Every rank knows every step's examples, so it picks its own share without asking the others. All
that trains is replicated, and one all-reduce a step sums the gradients.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minilora.data.batches import passes
from minilora.data.examples import Example
from minilora.device import Device
from minilora.messages import InputError, RunFailed

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    sharded: bool = False

    @property
    def first(self) -> bool:
        """The only process that writes."""
        return self.rank == 0

    def shares(self, examples: Sequence[Example]) -> list[list[Example]]:
        """Each rank's examples. The longest left goes to the rank with the fewest tokens."""
        shares: list[list[Example]] = [[] for _ in range(self.size)]
        tokens = [0] * self.size
        for example in sorted(examples, key=lambda example: -len(example.ids)):
            rank = tokens.index(min(tokens))
            shares[rank].append(example)
            tokens[rank] += len(example.ids)
        return shares

    def passes(self, examples: Sequence[Example], tokens: int) -> list[tuple[list[Example], int]]:
        """This rank's passes, each with its weight: 1, or 0 for a filler.

        Sharded ranks fetch each layer together, so all of them must make as many passes.
        """
        every = [passes(share, tokens) for share in self.shares(examples)]
        fillers = max(map(len, every)) - len(every[self.rank]) if self.sharded else 0
        filler = [Example(examples[0].ids[:2], [False, True])]
        return [(rows, 1) for rows in every[self.rank]] + [(filler, 0)] * fillers

    def sum(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value)
        return value

    def sum_gradients(self, params: Sequence[nn.Parameter]) -> None:
        if self.size > 1:
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
            flat = self.sum(torch.cat([grad.flatten().float() for grad in grads]))
            for param, grad in zip(params, flat.split([p.numel() for p in params]), strict=True):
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

    def shard(self, layer: nn.Module, device: Device) -> None:
        """Keep only this rank's slice of a layer's frozen weights between uses."""
        if self.sharded:
            from torch.distributed.device_mesh import DeviceMesh
            from torch.distributed.fsdp import fully_shard

            assert dist.group.WORLD is not None
            mesh = DeviceMesh.from_group(dist.group.WORLD, device.kind)
            trained = {param for param in layer.parameters() if param.requires_grad}
            fully_shard(layer, mesh=mesh, reshard_after_forward=True, ignored_params=trained)


@contextmanager
def join(device: Device, shard: bool, planning: bool) -> Iterator[World]:
    size = int(os.environ.get("WORLD_SIZE", 1))
    world = World(int(os.environ.get("RANK", 0)), size, shard)
    if shard and size == 1:
        raise InputError("--shard needs several processes. Start with torchrun --nproc-per-node N.")
    if shard and torch.__version__ < "2.12":
        raise InputError("--shard needs torch 2.12 or newer. Run `pip install --upgrade torch`.")
    if size == 1:
        yield world
        return
    # Long enough for the first rank's download. A process that dies is noticed at once anyway.
    backend = "nccl" if device.kind == "cuda" and not planning else "gloo"
    dist.init_process_group(backend, timeout=timedelta(hours=1))
    try:
        yield world
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise RunFailed(
                "Another process has stopped; see its output. Then --resume."
            ) from error
        raise
    dist.destroy_process_group()
