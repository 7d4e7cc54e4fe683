"""The device of each process, and under torchrun, starting the processes and sharding the base."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from minilora.core.adapt import changing_weights
from minilora.core.device import OTHER_BUILD, Device, best_kind, card, find_device
from minilora.errors import InputError, RunFailed
from minilora.system.memory import GIB, host_memory, local_processes
from minilora.system.terminal import chose, note
from minilora.training.distributed import World

# The cards that --dry-run can plan for, with their compute capability and their usable GiB.
CARDS = {
    "gtx1080": ((6, 1), 7.9),
    "v100-16gb": ((7, 0), 15.7),
    "v100": ((7, 0), 31.7),
    "t4": ((7, 5), 14.7),
    "a100": ((8, 0), 39.3),
    "a100-80gb": ((8, 0), 79.1),
    "rtx3060": ((8, 6), 11.6),
    "rtx3090": ((8, 6), 23.5),
    "a10": ((8, 6), 22.0),
    "l4": ((8, 9), 22.0),
    "rtx4090": ((8, 9), 23.5),
    "h100": ((9, 0), 79.1),
    "rtx5090": ((12, 0), 31.3),
}


def choose_device(requested: str, planning: bool = False) -> Device:
    name = requested.lower()
    reason = "set by --device"
    if name in CARDS:
        if not planning:
            raise InputError(f"--device {name} only plans. Add --dry-run, or use --device cuda.")
        capability, gib = CARDS[name]
        chose("device", "cuda", f"planning for a {name} with {gib} GiB")
        return card(capability, gib * GIB)
    if name == "auto":
        name = best_kind()
        reason = "torch sees no GPU" if name == "cpu" else "torch sees a GPU"
        hidden_on_purpose = "CUDA_VISIBLE_DEVICES" in os.environ and torch.version.cuda
        if name == "cpu" and shutil.which("nvidia-smi") and not hidden_on_purpose:
            note(f"Warning: nvidia-smi is here, but torch sees no GPU. {OTHER_BUILD}")
    if not re.fullmatch(r"cpu|mps|cuda(:\d{1,9})?", name):
        raise InputError(
            f"--device {requested} is unknown. Use cpu, cuda, cuda:N or mps, or with --dry-run "
            f"one of {', '.join(CARDS)}."
        )
    # A launcher may show each process a card of its own, which all of them then call cuda:0.
    has_own_card = "CUDA_VISIBLE_DEVICES" in os.environ and torch.cuda.device_count() == 1
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    elif name != "cpu" and local_processes() > 1 and not has_own_card:
        raise InputError(
            f"--device {name} would put {local_processes()} processes on one GPU. Drop torchrun, "
            "or use --device cuda and choose the cards with CUDA_VISIBLE_DEVICES."
        )
    device = find_device(name)
    if device.kind == "cuda":
        reason += f": {torch.cuda.get_device_name(name)}"
    chose("device", name, reason)
    return replace(device, memory=host_memory()) if name == "cpu" else device


def as_the_weakest(own: Device, everyones: list[Device]) -> Device:
    """The processes of a run must choose alike, or one might scale its loss and another not."""
    weakest = {}
    for ability in ("capability", "native_bf16", "has_flash", "memory"):
        weakest[ability] = min(getattr(device, ability) for device in everyones)
    chose("processes", len(everyones), "all choose as the weakest of their devices would")
    return replace(own, **weakest)


@contextmanager
def start_processes(requested: str, shard: bool, planning: bool) -> Iterator[tuple[World, Device]]:
    device = choose_device(requested, planning)
    world = World(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), shard)
    if shard and (world.size == 1 or torch.__version__ < "2.12"):
        raise InputError(
            "--shard needs several processes, and torch 2.12 or newer. Start with torchrun "
            "--nproc-per-node N."
        )
    if world.size == 1:
        yield world, device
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
        yield world, as_the_weakest(device, world.gather(device))
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        # NCCL's errors are as often about the cards or the network as about another process.
        raise RunFailed(
            f"Another process has stopped, or {backend} could not reach it: {str(error).strip()}\n"
            "See the other processes' output, or on GPUs set NCCL_DEBUG=INFO. Then --resume, or if "
            "no step was taken, give the same command again."
        ) from error
    dist.destroy_process_group()


def shard(module: nn.Module, device: Device, is_root: bool = False) -> None:
    """Keep only this rank's slice of a layer's frozen weights between uses.

    The whole model comes last, as the root. Under it the layers share their buffers, and one is
    fetched while another runs. It has no slices of its own.
    """
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    # The first rank saves by itself, so every rank keeps whole what is saved.
    saved = set(changing_weights(module).values())
    unsliced = [param for param in module.parameters() if type(param) is nn.Parameter]
    whole = {param for param in unsliced if is_root or param in saved}
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.kind)  # type: ignore[arg-type]
    fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


@contextmanager
def using_tf32(requested: bool) -> Iterator[None]:
    """Only cards that have TF32 heed this switch. It is the whole process's, so we put it back."""
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        if requested and matmul.fp32_precision != "tf32":
            matmul.allow_tf32 = True
            stack.callback(setattr, matmul, "allow_tf32", False)
        yield
