"""A small description of the hardware. Every choice is a pure function of it."""

import ctypes
import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from minilora.messages import InputError, chose, nearest

GIB = 2**30
# Cards that --dry-run can plan for: compute capability and usable GiB.
CARDS = {
    "gtx1080": ((6, 1), 7.9), "v100-16gb": ((7, 0), 15.7), "v100": ((7, 0), 31.7),
    "t4": ((7, 5), 14.7), "a100": ((8, 0), 39.3), "a100-80gb": ((8, 0), 79.1),
    "rtx3060": ((8, 6), 11.6), "rtx3090": ((8, 6), 23.5), "a10": ((8, 6), 22.0),
    "l4": ((8, 9), 22.0), "rtx4090": ((8, 9), 23.5), "h100": ((9, 0), 79.1),
    "rtx5090": ((12, 0), 31.3),
}  # fmt: skip


@dataclass(frozen=True)
class Device:
    name: str  # as torch.device takes it
    capability: tuple[int, int] = (0, 0)  # CUDA only
    native_bf16: bool = False  # emulated bf16 runs too, but slowly, so it does not count
    memory: float = float("inf")  # bytes that this process may use
    used: int = 0  # of those, what it holds before any weights

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def card(capability: tuple[int, int], memory: float = float("inf"), name: str = "cuda") -> Device:
    return Device(name, capability, capability >= (8, 0), memory)


def find_device(requested: str, planning: bool = False) -> tuple[Device, str]:
    name, reason = requested.lower(), "set by --device"
    if name in CARDS:
        if not planning:
            raise InputError(f"--device {name} only plans. Add --dry-run, or use --device cuda.")
        capability, gib = CARDS[name]
        return card(capability, gib * GIB), f"planning for a {name} with {gib} GiB"
    if name == "auto":
        gpu, apple = torch.cuda.is_available(), torch.backends.mps.is_available()
        name = "cuda" if gpu else "mps" if apple else "cpu"
        reason = "torch sees no GPU" if name == "cpu" else "torch sees a GPU"
    if name == "cpu":
        native = any(
            getattr(torch.cpu, probe, bool)()
            for probe in ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
        )
        return Device("cpu", native_bf16=native, memory=host_memory()), reason
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--device mps: torch sees no Apple GPU. Use --device cpu.")
        return Device("mps", memory=torch.mps.recommended_max_memory()), reason
    if not re.fullmatch(r"cuda(:\d+)?", name):
        guess = nearest(name, ["auto", "cpu", "cuda", "mps", *CARDS])
        raise InputError(f"--device {requested} is unknown. Did you mean {guess}?")
    index = int(name.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise InputError(
            f"cuda:{index} is needed, but torch {torch.__version__} sees {count} CUDA devices. "
            "Use --device cpu, or check the driver and that torch is a CUDA build."
        )
    capability = torch.cuda.get_device_capability(index)
    if not torch.version.hip:
        check_build(capability, torch.cuda.get_arch_list())
    torch.cuda.set_device(index)
    found = card(capability, torch.cuda.mem_get_info(index)[0], f"cuda:{index}")
    return found, f"{reason}: {torch.cuda.get_device_name(index)}"


def choose_device(requested: str, planning: bool = False) -> Device:
    device, reason = find_device(requested, planning)
    chose("device", device.name, reason)
    return device


def check_build(capability: tuple[int, int], architectures: list[str]) -> None:
    """A binary (sm_) serves later cards of its generation; PTX (compute_) serves all later ones."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        built = int(major), int(minor)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return
    cure = "pip install --upgrade torch"
    if capability < (7, 5):
        index = "https://download.pytorch.org/whl/cu126"
        cure = f'pip install --force-reinstall "torch<2.15" --index-url {index}'
    raise InputError(
        f"This torch build has no kernels for your GPU (capability {capability[0]}."
        f"{capability[1]}; it has {', '.join(architectures)}). Use --device cpu, or run:\n  {cure}"
    )


def counters(path: Path) -> dict[str, int]:
    """The `name number` lines of a Linux status file; none on other systems."""
    with suppress(OSError):
        return {k: int(n) for k, n in re.findall(r"^(\w+):?\s+(\d+)", path.read_text(), re.M)}
    return {}


def resident(peak: bool = False) -> int:
    """Bytes that this process holds, or held at most. 0 where the system does not tell."""
    return counters(Path("/proc/self/status")).get("VmHWM" if peak else "VmRSS", 0) * 1024


def tune_allocator(roomy: bool) -> None:
    """With room, glibc keeps what is freed, so that no step faults its pages in again.

    Without, it hands each large block straight back, so that holes in the heap cost nothing.
    """
    # oneDNN keeps code for each matrix shape that it meets: 0.8 GiB by default, as shapes vary.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_threshold, m_mmap_max = -1, -3, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(m_trim_threshold, 2**31 - 1 if roomy else 2**22)
        mallopt(m_mmap_threshold, 2**18)
        mallopt(m_mmap_max, 0 if roomy else 2**16)


def peak_memory(device: Device) -> int:
    if device.kind == "cuda":
        return torch.cuda.max_memory_reserved()
    return resident(peak=True) if device.kind == "cpu" else 0


def host_memory(root: Path = Path("/")) -> float:
    """The resident size that this process can reach: a container's limit counts."""
    free = float("inf")
    with suppress(AttributeError, ValueError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = counters(root / "proc/meminfo").get("MemAvailable", free / 1024) * 1024
    own = root / "proc/self/cgroup"
    groups = re.findall(r":(?:memory)?:/(.*)", own.read_text()) if own.exists() else []
    for mount, file in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):  # v2, v1
        for group in {part for g in ["", *groups] for part in (Path(g), *Path(g).parents)}:
            folder = root / "sys/fs/cgroup" / mount / group
            with suppress(OSError, ValueError):  # absent, or "max"
                used = counters(folder / "memory.stat")  # the page cache gives way, so omit it
                limit = int((folder / file).read_text())
                free = min(free, limit - used.get("anon", used.get("total_rss", 0)))
    return resident() + free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def on_device(values: list, device: torch.device | str) -> Tensor:
    """A list as a tensor. A copy from pinned memory does not make the host wait for the GPU."""
    pinned = torch.device(device).type == "cuda" and torch.cuda.is_available()
    return torch.tensor(values, pin_memory=pinned).to(device, non_blocking=pinned)


def out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(phrase in str(error) for phrase in phrases)
