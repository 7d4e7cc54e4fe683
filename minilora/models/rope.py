"""Rotary position embeddings (Su et al., 2021).

The elements of a query or a key are taken in pairs, and each pair is turned like a point in the
plane, by position * frequency. A query times a key then depends only on how far apart they are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.device import on_device
from ..errors import InputError
from .config import ModelConfig, checked


class Rope(NamedTuple):
    """Each is [tokens, 1, head_dim], and the same for every head."""

    cos: Tensor  # (cos, cos)
    signed_sin: Tensor  # (-sin, sin)


def angles(frequencies: tuple[float, ...], positions: Tensor, dtype: torch.dtype) -> Rope:
    # The angles are fp32, since bf16 cannot tell position 256 from 257.
    angle = positions.float()[:, None, None] * on_device(list(frequencies), positions.device)
    cos = angle.cos().to(dtype)  # [tokens, 1, head_dim / 2]
    sin = angle.sin().to(dtype)
    return Rope(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Each pair (a, b) becomes (a cos - b sin, b cos + a sin), on [tokens, heads, head_dim]."""
    # Element i pairs with element i + head_dim / 2, so rolling by half gives (b, a).
    swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return (x * rope.cos).addcmul_(swapped, rope.signed_sin)


def frequencies(config: ModelConfig, head_dim: int, max_positions: int) -> tuple[float, ...]:
    """One for each pair. They are plain numbers, so that no cast of the model can round them."""
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "full_attention" in own:  # Each kind of layer has its settings. These are the usual kind's.
        own = own["full_attention"] or {}
    rope = config | own
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling not in ("default", "linear", "llama3"):
        raise InputError(f"RoPE scaling {scaling!r} is not supported, only linear and llama3")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise InputError("partial_rotary_factor is not supported")

    theta = checked("rope_theta", rope.get("rope_theta") or 10000.0, float)
    exponents = torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
    frequency = 1 / theta**exponents
    if scaling == "linear":
        frequency = frequency / rope["factor"]
    if scaling == "llama3":
        # Llama 3 slows down the long waves, keeps the short ones, and blends those in between.
        trained_length = rope.get("original_max_position_embeddings", max_positions)
        turns = trained_length * frequency / (2 * math.pi)
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequency = frequency * (kept + (1 - kept) / rope["factor"])
    if head_dim % 2 or not (frequency.isfinite().all() and (frequency > 0).all()):
        raise ValueError("RoPE needs an even head_dim, and a positive rope_theta and factor")
    return tuple(frequency.tolist())
