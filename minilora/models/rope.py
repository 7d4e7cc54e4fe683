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


class Frequencies(NamedTuple):
    """They are plain numbers, so that no cast of the model can round them."""

    of_pairs: tuple[float, ...]
    gain: float  # Only YaRN's is not 1.


class Rope(NamedTuple):
    """Each is [tokens, 1, head_dim], and the same for every head."""

    cos: Tensor  # (cos, cos)
    signed_sin: Tensor  # (-sin, sin)


def angles(frequencies: Frequencies, positions: Tensor, dtype: torch.dtype) -> Rope:
    of_pairs, gain = frequencies
    # The angles are fp32, since bf16 cannot tell position 256 from 257.
    angle = positions.float()[:, None, None] * on_device(list(of_pairs), positions.device)
    cos = (gain * angle.cos()).to(dtype)  # [tokens, 1, head_dim / 2]
    sin = (gain * angle.sin()).to(dtype)
    return Rope(torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1))


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Each pair (a, b) becomes (a cos - b sin, b cos + a sin), on [tokens, heads, head_dim]."""
    # Element i pairs with element i + head_dim / 2, so rolling by half gives (b, a).
    swapped = x.roll(x.shape[-1] // 2, dims=-1)
    return (x * rope.cos).addcmul_(swapped, rope.signed_sin)


def frequencies(
    config: ModelConfig, head_dim: int, max_positions: int, may_be_partial: bool = False
) -> Frequencies:
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "full_attention" in own:  # Each kind of layer has its settings. These are the usual kind's.
        own = own["full_attention"] or {}
    rope = config | own
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling not in ("default", "linear", "llama3", "yarn"):
        raise InputError(f"RoPE scaling {scaling!r} is not supported, only linear, llama3 and yarn")
    share = rope.get("partial_rotary_factor")
    share = 1 if share is None else checked("partial_rotary_factor", share, float)
    if share != 1 and not (may_be_partial and 0 < share < 1):
        raise InputError("this partial_rotary_factor is not supported")
    width = int(head_dim * share)  # how many of a head's elements turn

    theta = checked("rope_theta", rope.get("rope_theta") or 10000.0, float)
    pairs = torch.arange(width // 2, device="cpu")
    frequency = 1 / theta ** (2 * pairs / width)
    # To reach further, a scaling slows down the long waves. It keeps the short ones, which tell
    # neighbours apart, and blends those in between. The linear kind keeps none.
    kept = torch.zeros_like(frequency)
    trained_length = rope.get("original_max_position_embeddings", max_positions)
    gain = 1.0
    if scaling == "llama3":
        turns = trained_length * frequency / (2 * math.pi)
        low = rope["low_freq_factor"]
        kept = (turns - low) / (rope["high_freq_factor"] - low)
    if scaling == "yarn":  # Peng et al., 2023
        if rope.get("mscale") or not rope.get("truncate", True):
            raise InputError("YaRN with mscale, or without truncate, is not supported")

        def pair_that_makes(turns: float) -> float:  # within the trained length
            return width / 2 * math.log(trained_length / (2 * math.pi * turns), theta)

        first = max(math.floor(pair_that_makes(rope.get("beta_fast") or 32)), 0)
        last = min(math.ceil(pair_that_makes(rope.get("beta_slow") or 1)), width - 1)
        kept = 1 - (pairs - first) / (last - first or 1e-3)
        # Among more keys a softmax is flatter, so queries and keys are made a little longer.
        gain = rope.get("attention_factor") or 1 + 0.1 * math.log(max(rope["factor"], 1))
    if scaling != "default":
        kept = kept.clamp(0, 1)
        frequency = frequency * (kept + (1 - kept) / rope["factor"])
    if width % 2 or not (frequency.isfinite().all() and (frequency > 0).all()):
        raise ValueError("RoPE needs an even head_dim, and a positive rope_theta and factor")
    return Frequencies(tuple(frequency.tolist()), checked("attention_factor", gain, float))
