"""The three dtypes, decided once: frozen storage, compute, and master (all that trains).

Dense frozen weights are stored in the compute dtype. Masters are never fp16, and each layer casts
its own weights to its input's dtype, so there is no autocast and no pair of types can clash.
"""

from dataclasses import dataclass

import torch

from minilora.device import Device
from minilora.messages import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Precision:
    compute: torch.dtype
    master: torch.dtype

    @property
    def scaler(self) -> bool:
        """Small gradients underflow in fp16 unless the loss is scaled. bf16 has fp32's range."""
        return self.compute == torch.float16


def choose_precision(device: Device, dtype: str, master: str = "fp32") -> tuple[Precision, str]:
    if dtype != "auto":
        reason = "set by --dtype"
        half_on_cpu = dtype == "fp16" and device.kind == "cpu"
        if half_on_cpu or (dtype == "bf16" and not device.native_bf16):
            reason += f"; this {device.kind} may only emulate it, which is slow"
    elif device.native_bf16:
        dtype, reason = "bf16", f"this {device.kind} has native bf16"
    elif device.kind != "cuda":
        dtype, reason = "fp32", f"no native bf16 is known on this {device.kind}"
    elif master == "bf16":
        dtype, reason = "fp32", "this GPU lacks native bf16, and fp16 needs fp32 masters"
    else:
        dtype, reason = "fp16", "this GPU lacks native bf16"
    if dtype == "fp16" and master != "fp32":
        raise InputError(
            "--dtype fp16 needs loss scaling, which needs fp32 masters. "
            "Drop --master-dtype bf16, or use --dtype bf16."
        )
    return Precision(DTYPES[dtype], DTYPES[master]), reason
