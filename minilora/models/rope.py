"""Rotary position embeddings: each pair of a head's elements turns by position * frequency."""

import math

import torch
from torch import Tensor

from minilora.device import on_device
from minilora.disk import Json
from minilora.messages import InputError

Rope = tuple[Tensor, Tensor]  # cos and signed sin, each [tokens, 1, head_dim]


def frequencies(config: Json, head_dim: int, positions: int) -> tuple[float, ...]:
    """Plain numbers, not a buffer, so that no cast of the model can round them."""
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3"):
        raise InputError(f"RoPE scaling {kind!r} is not supported, only linear and llama3")
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise InputError("partial_rotary_factor is not supported")
    exponents = torch.arange(0, head_dim, 2, device="cpu").float() / head_dim
    f = 1 / (rope.get("rope_theta") or 10000.0) ** exponents
    if kind == "linear":
        f = f / rope["factor"]
    if kind == "llama3":  # slow down the long waves, keep the short ones, and blend between
        turns = rope.get("original_max_position_embeddings", positions) * f / (2 * math.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        keep = ((turns - low) / (high - low)).clamp(0, 1)
        f = f * (keep + (1 - keep) / rope["factor"])
    # A precaution: a process's first cos and sin run here on one thread, since MKL's set-up
    # is suspected of giving coarse values when two threads reach it at once.
    f[:1].cos().sin()
    return tuple(f.tolist())


def angles(frequencies: tuple[float, ...], positions: Tensor, dtype: torch.dtype) -> Rope:
    # In fp32, since bf16 cannot tell position 256 from 257.
    angle = positions.float()[:, None, None] * on_device(list(frequencies), positions.device)
    cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Element i pairs with i + head_dim / 2: (a, b) -> (a cos - b sin, b cos + a sin)."""
    cos, sin = rope
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)
