"""The three dtypes, decided once: frozen storage, compute, and master (all that trains).

Dense frozen weights are stored in the compute dtype. Masters are never fp16, and each layer casts
its own weights to its input's dtype, so there is no autocast and no pair of types can clash.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from minilora.errors import InputError
from minilora.system.device import Device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    master: torch.dtype

    @property
    def needs_scaler(self) -> bool:
        """Small gradients underflow in fp16 unless the loss is scaled. bf16 has fp32's range."""
        return self.compute == torch.float16


def choose_dtype(
    device: Device, requested: str, master: str, fits_fp16: bool = True
) -> tuple[str, str]:
    """The compute dtype, and the reason. `fits_fp16` is whether the model's activations do."""
    if requested != "auto" and is_native(device, requested):
        return requested, "set by --dtype"
    if requested != "auto":
        return requested, f"set by --dtype; this {device.kind} may only emulate it, which is slow"
    if device.native_bf16:
        return "bf16", f"this {device.kind} has native bf16"
    if device.kind != "cuda":
        return "fp32", f"no native bf16 is known on this {device.kind}"
    if not fits_fp16:
        return "fp32", "this GPU lacks native bf16, and this model overflows in fp16"
    if master == "bf16":
        return "fp32", "this GPU lacks native bf16, and fp16 needs fp32 masters"
    return "fp16", "this GPU lacks native bf16"


def is_native(device: Device, dtype: str) -> bool:
    if dtype == "bf16":
        return device.native_bf16
    return dtype == "fp32" or device.kind != "cpu"


def choose_precision(
    device: Device, requested: str, master: str = "fp32", fits_fp16: bool = True
) -> tuple[Precision, str]:
    dtype, reason = choose_dtype(device, requested, master, fits_fp16)
    if dtype == "fp16" and master != "fp32":
        raise InputError(
            "--dtype fp16 needs loss scaling, which needs fp32 masters. "
            "Drop --master-dtype bf16, or use --dtype bf16."
        )
    return Precision(DTYPES[dtype], DTYPES[master]), reason


def choose_tf32(device: Device, dtype: torch.dtype, requested: bool) -> tuple[str, str] | None:
    """Whether fp32 products round their inputs to 11 bits, and why. None if it does not arise."""
    has_tf32 = device.kind == "cuda" and device.capability >= (8, 0)
    if has_tf32 and dtype == torch.float32:
        if requested:
            return "on", "set by --tf32"
        return "off", "--tf32 makes fp32 products several times faster, with 11 significant bits"
    if not requested:
        return None
    if has_tf32:
        return "on", f"set by --tf32, but it gains little when the run computes in {NAMES[dtype]}"
    return "off", "--tf32 needs a GPU of capability 8.0 or more"


@contextmanager
def using_tf32(requested: bool) -> Iterator[None]:
    """Only cards that have TF32 heed this switch. It is the whole process's, so we put it back."""
    matmul = torch.backends.cuda.matmul
    switches = requested and matmul.fp32_precision != "tf32"
    if switches:
        matmul.allow_tf32 = True
    try:
        yield
    finally:
        if switches:
            matmul.allow_tf32 = False


def choose_products(device: Device) -> tuple[str, str]:
    """How --quant w8a8 multiplies, and the reason."""
    if not device.native_int8:
        needs = "a CPU with AVX-512 VNNI, or a GPU of capability 8.0"
        return "dequantised", f"int8 products need {needs}, so w8a8 only saves memory here"
    if device.kind == "cuda":
        return "int8", "dequantised for up to 16 tokens, or a width that is no multiple of 8"
    return "int8", "this cpu has VNNI"
