"""Memory, of the host and of a GPU: how much there is, how much is used, and what may be taken."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from minilora.system.terminal import chose

if TYPE_CHECKING:
    from minilora.core.device import Device

GIB = 2**30
OUTSIDE_THE_ALLOCATOR = 0.3 * GIB  # Kernels are loaded onto a card as they are first used.
# The numbers of glibc's settings, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
# Each library has its own words for it.
OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "bad_alloc",
    "_ALLOC_FAILED",  # cuBLAS and cuSOLVER, which allocate outside torch
    "ALLOCATION_FAILED",  # cuDNN
    "Invalid buffer size",  # MPS, for one tensor that is larger than Metal allows
)

mps_peak = 0  # Apple's driver tells only what it holds now, so we note that before each release.


def number_in(path: Path, name: str) -> int:
    """The number after `name` in a Linux status file. It is 0 on other systems, which have none."""
    with suppress(OSError, IndexError):
        return int(re.findall(rf"(?m)^{name}:?\s+(\d+)", path.read_text())[0])
    return 0


def resident(peak: bool = False) -> int:
    """The bytes that this process holds, or held at most."""
    return number_in(Path("/proc/self/status"), "VmHWM" if peak else "VmRSS") * 1024


def local_processes() -> int:
    """How many processes torchrun has started on this machine."""
    return int(os.getenv("LOCAL_WORLD_SIZE", "1"))


def host_memory(root: Path = Path("/")) -> float:
    """The resident size that this process can reach. The processes of a run share what is free."""
    free = number_in(root / "proc/meminfo", "MemAvailable") * 1024 or math.inf
    with suppress(AttributeError, ValueError):  # Windows has no sysconf.
        free = min(free, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return resident() + min(free, free_in_container(root)) / local_processes()


def free_in_container(root: Path) -> float:
    """What this process's control group, and each group above it, still allows."""
    groups = [Path()]
    with suppress(OSError):
        for name in re.findall(r":(?:memory)?:/(.*)", (root / "proc/self/cgroup").read_text()):
            groups += [name, *Path(name).parents]
    free = math.inf
    for mount, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):  # v2, then v1
        for group in groups:
            folder = Path(root, "sys/fs/cgroup", mount, group)
            with suppress(OSError, ValueError):  # The file may be absent, or say "max".
                limit = int((folder / file).read_text())
                # The page cache gives way when memory is short, so it does not count as used.
                free = min(free, limit - number_in(folder / "memory.stat", "(?:anon|total_rss)"))
    return free


def tune_allocator(keep_freed: bool) -> None:
    """If glibc keeps what is freed, no step has to fault its pages in again, which is faster.

    Otherwise it hands each large block straight back, so that holes in the heap cost nothing.
    It always does so from 30 MiB on, as for a chunk of logits: no other tensor would fill its hole.
    """
    # oneDNN keeps code for each matrix shape that it meets: 0.8 GiB by default, as shapes vary.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 30 * 2**20 if keep_freed else 2**18)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1 if keep_freed else 2**22)


def is_out_of_memory(error: BaseException) -> bool:
    has_the_words = any(phrase in str(error) for phrase in OUT_OF_MEMORY)
    return has_the_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


def memory_in_use(device_kind: str) -> int:
    if device_kind == "cuda":
        return torch.cuda.memory_allocated()
    if device_kind == "mps":
        return torch.mps.current_allocated_memory()
    return resident()


def peak_memory(device_kind: str) -> int:
    if device_kind == "cuda":
        return torch.cuda.max_memory_allocated()
    if device_kind == "mps":
        return max(mps_peak, torch.mps.driver_allocated_memory())
    return resident(peak=True)


def empty_cache(device_kind: str) -> None:
    """torch keeps freed blocks for itself, where cuBLAS and other programs cannot get at them."""
    global mps_peak
    if device_kind == "cuda":
        torch.cuda.empty_cache()
    if device_kind == "mps":
        mps_peak = peak_memory("mps")
        torch.mps.empty_cache()


def share_with_the_system(device_kind: str) -> None:
    """A Mac's GPU has no memory of its own, so a large cache pushes other programs into swap."""
    if device_kind == "mps":
        cached = torch.mps.driver_allocated_memory() - memory_in_use("mps")
        if cached > torch.mps.recommended_max_memory() / 4:
            empty_cache("mps")


@contextmanager
def managing_memory(device: "Device", max_memory: float | None) -> Iterator[None]:
    """Sets a GPU's allocator up for one run. A notebook goes on afterwards, so the cap is lifted.

    Past the cap an allocation fails, and a step recovers from that.
    """
    global mps_peak
    mps_peak = 0
    if device.kind == "cuda":
        torch.cuda.reset_peak_memory_stats()
        if device.system == "linux":
            expand_segments(device.name)
    # Under Linux a card refuses what it does not have. A Mac would swap, and Windows would spill.
    if device.kind == "cpu" or (device.system == "linux" and not max_memory):
        yield
        return
    cap = max_memory * GIB if max_memory else device.memory
    chose("memory cap", f"{cap / GIB:.1f} GiB", "--max-memory, or else what the GPU has free")
    backend: Any = getattr(torch, device.kind)
    if device.kind == "cuda":
        earlier = backend.get_per_process_memory_fraction()
        allowed = backend.memory_allocated() + max(cap - OUTSIDE_THE_ALLOCATOR, cap / 2)
        fraction = min(earlier, allowed / backend.mem_get_info()[1])
    else:  # These are multiples of the recommended memory. torch starts at 1.7, and takes up to 2.
        earlier = float(os.getenv("PYTORCH_MPS_HIGH_WATERMARK_RATIO") or 1.7)
        fraction = min(2.0, cap / backend.recommended_max_memory())
    backend.set_per_process_memory_fraction(fraction)
    try:
        yield
    finally:
        backend.set_per_process_memory_fraction(earlier)


def expand_segments(card: str) -> None:
    """Passes differ in size, so the blocks of one seldom fit the next. Growing segments do."""
    if os.getenv("PYTORCH_ALLOC_CONF") or os.getenv("PYTORCH_CUDA_ALLOC_CONF"):
        return  # The user has chosen.
    # The environment variable may have been read already, and torch has no public call for this.
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    configure = configure or torch.cuda.memory._set_allocator_settings
    configure("expandable_segments:True")
    try:
        torch.empty(2**22, device=card)
    except RuntimeError:  # Some virtual GPUs cannot map memory in this way.
        configure("expandable_segments:False")
