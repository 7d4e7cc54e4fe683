"""Faster forms of what the trainer computes. A first reading can skip this whole folder.

Each equals its plain form up to rounding, and a test holds it to that. The trainer never names
them: swap_in() puts them in place. To change a plain form that is listed there, delete its line.
"""

from dataclasses import replace

import torch

from minilora.core import batch, kernels, loss, quant
from minilora.core.device import NO_MASK, Device, choose_kernel
from minilora.errors import InputError
from minilora.fast import attention, decode, four_bit, head, integers, layers
from minilora.models.decoder import Decoder


def swap_in() -> None:
    """For the rest of this process."""
    kernels.matmul = layers.matmul
    kernels.frozen_product = decode.frozen_product
    kernels.add_product = layers.add_product
    kernels.integer_product = integers.integer_product
    kernels.rms_norm = layers.rms_norm
    kernels.swiglu = layers.swiglu
    quant.dequantize_4bit = four_bit.dequantize_4bit
    loss.chunked_losses = head.chunked_losses
    batch.Rows = attention.TiledRows  # type: ignore[misc]


def set_attention(model: Decoder, device: Device, masked: bool, requested: str) -> tuple[str, str]:
    """Give the model the kernel that choose_kernel() picks, or ours. It returns which, and why."""
    suits_tiles = device.kind == "cpu" and model.dtype != torch.float16 and not masked
    if suits_tiles and requested in ("auto", "tiled"):
        model.pattern = attention.TiledPattern(**vars(model.pattern))
        return "tiled", "minilora's own, the fastest on a cpu; in fp32, rows past 1,024 take flash"
    if requested == "tiled":
        raise InputError(
            "--attention tiled cannot run: it is only for bf16 and fp32 on a cpu, and "
            f"{NO_MASK}. Use --attention auto."
        )
    kernel, reason = choose_kernel(device, model.dtype, model.pattern.head_dim, masked, requested)
    model.pattern = replace(model.pattern, kernel=kernel)
    return kernel, reason
