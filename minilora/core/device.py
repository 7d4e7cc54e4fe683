"""The hardware, and what follows from it: the dtype to compute in, and the attention kernel.

Each choice is a pure function of a small description, so a laptop can test what a T4 will get.

There are three dtypes: frozen storage, compute, and master (all that trains). Dense frozen weights
are stored in the compute dtype. Masters are never fp16, and each layer casts its own weights to
its input's dtype, so there is no autocast and no pair of types can clash.
"""

import functools
import math
import os
import platform
import re
import sys
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
NO_MASK = "takes no mask, which ALiBi and rows past the sliding window need"
OTHER_BUILD = (
    "For a torch that suits your card, run `pip install --force-reinstall torch --index-url "
    "https://download.pytorch.org/whl/cu126` (cu130 for an RTX 50), and check the driver."
)


@dataclass(frozen=True)
class Device:
    name: str  # as torch.device takes it
    capability: tuple[int, int] = (0, 0)  # for CUDA only
    native_bf16: bool = False  # Emulated bf16 runs too, but slowly, so it does not count.
    memory: float = math.inf  # the bytes that this process may use
    has_flash: bool = True  # torch's builds for Windows have no flash attention for CUDA.
    system: str = "linux"  # as sys.platform names it, or "wsl"

    @property
    def kind(self) -> str:
        return self.name.partition(":")[0]


def card(capability: tuple[int, int], memory: float = math.inf, name: str = "cuda") -> Device:
    return Device(name, capability, capability >= (8, 0), memory)


def best_kind() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def find_device(name: str) -> Device:
    """`name` is cpu, mps, cuda or cuda:N."""
    if name == "cpu":
        return Device("cpu", native_bf16=cpu_has_bf16())
    if name != "mps":
        return find_card(int(name.partition(":")[2] or 0))
    if not torch.backends.mps.is_available():
        raise InputError("--device mps: torch sees no Apple GPU. Use --device cpu.")
    has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
    memory = torch.mps.recommended_max_memory()
    return Device("mps", native_bf16=has_bf16, memory=memory, system="darwin")


def cpu_has_bf16() -> bool:
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, probe, bool)() for probe in probes)  # An older torch lacks one.


def find_card(index: int) -> Device:
    count = torch.cuda.device_count()
    if index >= count:
        remedy = f"Use --device cuda, with at most {count} processes on this machine."
        raise InputError(
            f"cuda:{index} is needed, but torch {torch.__version__} sees {count} CUDA devices. "
            + (remedy if count else f"Use --device cpu. {OTHER_BUILD}")
        )
    capability = torch.cuda.get_device_capability(index)
    if not torch.version.hip:
        check_build(capability, torch.cuda.get_arch_list())
    torch.cuda.set_device(index)
    torch.cuda.empty_cache()  # What an earlier run in this process left cached is free too.
    free, _ = torch.cuda.mem_get_info(index)
    system = "wsl" if "microsoft" in platform.release().lower() else sys.platform
    return replace(
        card(capability, free, f"cuda:{index}"),
        has_flash=torch.backends.cuda.is_flash_attention_available(),
        system=system,
    )


def check_build(capability: tuple[int, int], architectures: list[str]) -> None:
    """A binary (sm_) serves later cards of its generation; PTX (compute_) serves all later ones."""
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        built_for = (int(major), int(minor))
        if built_for <= capability and (kind == "compute" or built_for[0] == capability[0]):
            return
    raise InputError(
        f"This torch build has no kernels for your GPU (capability {capability}; it has "
        f"{', '.join(architectures)}). Use --device cpu. {OTHER_BUILD}"
    )


@functools.cache
def activation_bits(device: torch.device) -> int:
    """How many bits of an activation the device multiplies fast, and exactly, by int8. It may be 0.

    Without VNNI, x86 adds each pair of products in 16 bits, which 8-bit activations would overflow.
    """
    if device.type == "cuda":
        return 8 if torch.cuda.get_device_capability(device) >= (8, 0) else 0
    if device.type != "cpu" or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return 0
    # That variable can forbid oneDNN, which has the kernels, to use VNNI.
    return 8 if torch.cpu._is_vnni_supported() and not os.getenv("ONEDNN_MAX_CPU_ISA") else 7


def choose_dtype(
    device: Device, requested: str = "auto", master: str = "fp32", fits_fp16: bool = True
) -> tuple[torch.dtype, str]:
    """The compute dtype, and the reason. `fits_fp16` is whether the model's activations do."""
    if requested == "fp16" and master != "fp32":
        raise InputError(
            "--dtype fp16 needs loss scaling, which needs fp32 masters. "
            "Drop --master-dtype bf16, or use --dtype bf16."
        )
    if requested != "auto":
        slow = "" if is_native(device, requested) else "; this device may only emulate it, slowly"
        return DTYPES[requested], f"set by --dtype{slow}"
    if device.native_bf16:
        return torch.bfloat16, f"this {device.kind} has native bf16"
    if device.kind != "cuda":
        return torch.float32, f"no native bf16 is known on this {device.kind}"
    if not fits_fp16:
        return torch.float32, "this GPU lacks native bf16, and this model overflows in fp16"
    if master == "bf16":
        return torch.float32, "this GPU lacks native bf16, and fp16 needs fp32 masters"
    return torch.float16, "this GPU lacks native bf16"


def is_native(device: Device, dtype: str) -> bool:
    if dtype == "bf16":
        return device.native_bf16
    return dtype == "fp32" or device.kind != "cpu"


def choose_kernel(
    device: Device, dtype: torch.dtype, head_dim: int, masked: bool, requested: str = "auto"
) -> tuple[str, str]:
    """The fastest attention kernel that can train this model here, and the reason."""
    obstacles = {
        "flash": flash_obstacle(device, dtype, head_dim, masked),
        "efficient": efficient_obstacle(device, dtype, head_dim),
        "math": None,  # It takes any call.
    }
    if requested != "auto":
        if obstacles[requested]:
            raise InputError(
                f"--attention {requested} cannot run: it {obstacles[requested]}. "
                "Use --attention auto or math."
            )
        return requested, "set by --attention"
    reasons = []
    for kernel, obstacle in obstacles.items():
        if not obstacle:
            break
        reasons.append(f"{kernel} {obstacle}")
    return kernel, "; ".join(reasons) or f"the fastest kernel that can run on this {device.kind}"


def flash_obstacle(device: Device, dtype: torch.dtype, head_dim: int, masked: bool) -> str | None:
    if device.kind != "cuda":
        return None if device.kind == "cpu" else "does not exist for training on mps"
    if not device.has_flash:
        return "is not in this build of torch, nor in any for Windows"
    if device.capability < (8, 0):
        return "needs a GPU of capability 8.0 or more"
    if dtype == torch.float32:
        return "needs --dtype bf16 or fp16"
    if masked:
        return NO_MASK
    consumer_card = device.capability in ((8, 6), (8, 9)) or device.capability[0] == 12
    if head_dim > 256 or (consumer_card and 192 < head_dim <= 224):
        return f"does not take head size {head_dim}"
    return None


def efficient_obstacle(device: Device, dtype: torch.dtype, head_dim: int) -> str | None:
    if device.kind != "cuda":
        return f"does not exist for training on {device.kind}"
    if dtype == torch.bfloat16 and device.capability < (8, 0):
        return "needs --dtype fp16 or fp32 on this GPU"
    first_with_tensor_cores = (8, 0) if dtype == torch.float32 else (7, 0)
    multiple = 16 // dtype.itemsize  # Tensor cores read 16 bytes at a time.
    if device.capability >= first_with_tensor_cores and head_dim % multiple:
        return f"needs a head size that is a multiple of {multiple}"
    return None


def on_device(values: list, device: torch.device | str) -> Tensor:
    """torch.tensor(values).to(device). A copy from pinned memory does not make the host wait."""
    pinned = torch.device(device).type == "cuda" and torch.cuda.is_available()
    return torch.tensor(values, pin_memory=pinned).to(device, non_blocking=pinned)


COMPILES_EACH_SHAPE = ("mps",)


def rounded_up(size: int, device: torch.device | str) -> int:
    """On a Mac, the next of 32, 64, ..., 512, 576, 640, ...: past 256, at most an eighth more.

    MPS compiles a graph for each shape that it meets and keeps it, and nearly every flat batch has
    a new number of tokens. What fills the gap reaches no loss, and so changes no result.
    """
    if torch.device(device).type not in COMPILES_EACH_SHAPE:
        return size
    step = max(32, 2 ** size.bit_length() // 16)
    return size + -size % step
