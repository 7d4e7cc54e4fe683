"""Causal attention over a flat batch. A model's layers never learn which tokens form a row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .device import on_device
from .layout import Layout
from .recurrence import Chunks

# Each list ends in MATH, which takes any call, so "No available kernel" cannot happen.
BACKENDS = {
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
}
QUERY_CHUNK = 512  # how many queries one masked call takes

# All that a model's layer knows of attention:
# q [tokens, heads, head_dim], k and v [tokens, kv_heads, head_dim] -> [tokens, heads * head_dim]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """softmax(Q Kᵀ / √d + mask) V, on [rows, heads, length, d] (Vaswani et al., 2017)."""
    k, v = repeat_heads(k, v, heads=q.shape[1])
    length, head_dim = q.shape[2:]
    if mask is None:
        mask = torch.full((length, length), -torch.inf, device=q.device).triu(1)  # the future
    # The scores are fp32, since they can overflow in fp16.
    scores = q.float() @ k.float().mT / head_dim**0.5  # [rows, heads, queries, keys]
    weights = (scores + mask).softmax(dim=-1)
    return (weights @ v.float()).to(q.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kernel: str) -> Tensor:
    """The same as plain_attention(). The fast kernels never hold all of the scores at once."""
    if kernel == "math":
        return plain_attention(q, k, v, mask)

    if kernel != "flash" or mask is not None:
        # Only flash takes fewer KV heads than query heads. The others would quietly fall to MATH.
        k, v = repeat_heads(k, v, heads=q.shape[1])
    # We choose the kernel here, not around the model, so that a recomputed layer gets it too.
    with sdpa_kernel(BACKENDS[kernel]):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, enable_gqa=k.shape[1] != q.shape[1]
        )


def repeat_heads(k: Tensor, v: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """In grouped-query attention, several query heads share one head of keys and values."""
    repeats = heads // k.shape[1]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, dim=1), v.repeat_interleave(repeats, dim=1)


@dataclass(frozen=True)
class AttentionPattern:
    """How a model attends, beyond being causal."""

    head_dim: int
    window: int | None = None  # a query sees only this many tokens, itself included
    slopes: tuple[float, ...] = ()  # ALiBi (Press et al., 2021), one for each head
    kernel: str = "flash"

    def needs_mask(self, length: int) -> bool:
        past_the_window = self.window is not None and length > self.window
        return past_the_window or bool(self.slopes)

    def mask(self, queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """What is added to the scores: positions [rows, Q] and [K] -> [rows, heads, Q, K]."""
        queries = queries[:, None, :, None]
        distance = queries - keys
        unseen = distance < 0
        if self.window:
            unseen |= distance >= self.window
        bias = torch.zeros((), device=keys.device)
        if self.slopes:
            # Falcon was trained with slope * position rounded to bf16, so we round it too.
            slopes = on_device(list(self.slopes), keys.device).bfloat16()[:, None, None]
            key_bias = (slopes * keys.bfloat16()).float()
            # Taking off the query's own bias leaves the softmax alone, and the values small.
            query_bias = (slopes * queries.bfloat16()).float()
            bias = (key_bias - query_bias) * self.head_dim**-0.5
        mask = torch.where(unseen, -torch.inf, bias).to(dtype)
        # The efficient kernel copies a mask at every call, unless each row of it is aligned.
        return F.pad(mask, (0, -len(keys) % 16))[..., : len(keys)]


class Rows(Layout):
    """The rows of a flat batch. `paths[r]` lists the slots of row r, shared ones included.

    To attend, we lay the rows out again, padded on the right in a few blocks of like length.
    The padding comes after every real token, so causal attention ignores it with no mask.
    That repeats the queries of a shared prefix. Set-up may swap in a subclass that does not.
    """

    def __init__(self, paths: list[list[int]], device: torch.device | str, slots: int = 0) -> None:
        super().__init__(blocks_of_like_length(paths), device, slots)
        self.paths = paths
        self.longest = max(map(len, paths))
        positions = {slot: position for path in paths for position, slot in enumerate(path)}
        self.positions = on_device([positions.get(slot, 0) for slot in self.all_slots], device)
        self.masks: dict[tuple, Tensor] = {}  # Layers with the same pattern share their masks.

    def past(self, earlier: list[Tensor] | None = None, kept: list[Tensor] | None = None) -> Chunks:
        """What a recurrent layer gets in the place of attend()."""
        return Chunks(self.paths, self.places.device, len(self.places), earlier, kept)

    def attend(
        self, pattern: AttentionPattern, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        blocks = zip(self.lay_out(q), self.lay_out(k), self.lay_out(v), strict=True)
        outputs = [self.attend_in_block(pattern, *block) for block in blocks]
        return self.put_back(outputs).flatten(1)  # [tokens, heads * head_dim]

    def attend_in_block(
        self, pattern: AttentionPattern, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        length = q.shape[2]
        if mask is not None or not pattern.needs_mask(length):
            return attention(q, k, v, mask, pattern.kernel)
        # A whole mask would be [length, length]. So we take a chunk of queries at a time,
        # with only the keys that it can see.
        k, v = repeat_heads(k, v, heads=q.shape[1])  # Otherwise each chunk would keep its own copy.
        outputs = []
        for start in range(0, length, QUERY_CHUNK):
            end = min(start + QUERY_CHUNK, length)
            first_key = max(0, start + 1 - (pattern.window or length))
            entry = (pattern, q.dtype, start, end)
            if entry not in self.masks:
                queries = torch.arange(start, end, device=q.device)
                keys = torch.arange(first_key, end, device=q.device)
                self.masks[entry] = pattern.mask(queries[None], keys, q.dtype)
            chunk = (q[:, :, start:end], k[:, :, first_key:end], v[:, :, first_key:end])
            outputs.append(attention(*chunk, self.masks[entry], pattern.kernel))
        return torch.cat(outputs, dim=2)


def blocks_of_like_length(paths: list[list[int]]) -> list[list[list[int]]]:
    """Longest first. Up to a fifth, or 16 tokens, of padding costs less than another call."""
    blocks: list[list[list[int]]] = []
    shortest = float("inf")
    for path in sorted(paths, key=len, reverse=True):
        if len(path) < shortest:
            blocks.append([])
            shortest = min(0.8 * len(path), len(path) - 16)
        blocks[-1].append(path)
    return blocks
