"""The processes of a run: one, or several under torchrun. They start, sum and stop together.

Every rank knows every step's examples, so it picks its own share without asking the others. All
that trains is replicated, and one all-reduce a step sums the gradients.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from minilora.core.adapt import lora_layers, own_state, trainable
from minilora.core.batch import Example
from minilora.data.examples import Group
from minilora.errors import InputError, RunFailed
from minilora.system.device import Device
from minilora.training.passes import split_into_passes, tokens_in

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
        passes = []
        for one_pass in by_rank[self.rank]:
            passes.append(([example for group in one_pass for example in group], 1))
        if self.sharded:
            # Sharded ranks fetch each layer together, so all of them must make as many passes.
            missing = max(len(others) for others in by_rank) - len(passes)
            passes += [(min(groups, key=tokens_in), 0)] * missing
        return passes

    def sum_figures(self, figures: dict[str, Tensor]) -> dict[str, float]:
        """A rank that had no examples has no figures, so they are matched by name."""
        own = {name: value.item() for name, value in figures.items()}
        totals: dict[str, float] = defaultdict(float)
        for of_one_rank in self.gather(own):
            for name, value in of_one_rank.items():
                totals[name] += value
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

    def copy_from_first(self, params: Sequence[nn.Parameter]) -> None:
        """A custom start, such as an SVD, need not come out the same on every machine."""
        if self.size > 1:
            for param in params:
                dist.broadcast(param.data, src=0)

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
        if not self.sharded:
            return
        # The first rank saves these by itself, so every rank keeps them whole.
        whole = set(trainable(layer).values())
        for lora in lora_layers(layer).values():
            whole.update(t for t in own_state(lora).values() if isinstance(t, nn.Parameter))
        shard_module(layer, device, whole)

    def shard_root(self, model: nn.Module, device: Device) -> None:
        """Under one root, the layers share their buffers, and one is fetched while another runs."""
        if self.sharded:
            # A slice has a type of its own. All else stays whole, so the root itself has nothing.
            whole = {param for param in model.parameters() if type(param) is nn.Parameter}
            shard_module(model, device, whole)


def shard_module(module: nn.Module, device: Device, whole: set[nn.Parameter]) -> None:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    assert dist.group.WORLD is not None
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.kind)
    fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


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
    backend = "nccl" if device.kind == "cuda" and not planning else "gloo"
    if not dist.is_backend_available(backend):
        raise InputError(
            f"This build of torch has no {backend}, which several processes need. On Windows, "
            "use one process, or WSL."
        )
    try:
        # An hour allows for the first rank's download. A process that dies is noticed at once.
        dist.init_process_group(backend, timeout=timedelta(hours=1))
        yield world
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise lost_contact(backend, error) from error
        raise
    dist.destroy_process_group()


def lost_contact(backend: str, error: RuntimeError) -> RunFailed:
    """NCCL's errors are as often about the cards or the network as about another process."""
    remedy = "See the other processes' output"
    if backend == "nccl":
        remedy += ", or set NCCL_DEBUG=INFO"
    return RunFailed(
        f"Another process has stopped, or {backend} could not reach it: {str(error).strip()}\n"
        f"{remedy}. Then --resume, or if no step was taken, give the same command again."
    )
