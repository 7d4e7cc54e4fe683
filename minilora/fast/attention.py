"""Attention straight on a flat batch's slots, a tile at a time, by torch's kernels or our own.

A slot's keys are the slots on its path. A tile is a stretch of slots that ask together: it reads
every key that any of them needs, and a mask hides from each those of the other rows.

    row 0   slots 0 1 2 3          keys   0 1 4 5 6
    row 1   slots 0 1 4 5       query 4   x x x . .      One tile serves rows 1 and 2.
    row 2   slots 0 1 6               5   x x x x .      Slots 0 and 1 asked once, with row 0.
                                      6   x x . . x
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from minilora.core.attention import AttentionPattern, Rows
from minilora.core.device import on_device
from minilora.fast.heap import empty

TILE = 128  # how many queries our own kernel takes at once
MASKED_TILE = 512  # the same for torch's kernels
LONG_PREFIX = 128  # Repeating a shorter one costs less than the masks that tiles need.


@dataclass
class Tile:
    start: int  # Its queries are the slots from `start` up to `end`.
    end: int
    paths: list[list[int]]  # the rows that it serves, each up to its last query here
    keys: set[int]

    @property
    def queries(self) -> int:
        return self.end - self.start

    @property
    def scores(self) -> int:
        return self.queries * len(self.keys)

    @property
    def is_whole_row(self) -> bool:
        return len(self.paths) == 1 and self.queries == len(self.keys)

    def unseen(self) -> Tensor:
        """[queries, last keys]: which keys are hidden. Every query sees the keys before these."""
        keys = sorted(self.keys)
        by_all = set(self.paths[0]).intersection(*self.paths[1:])
        first = next(n for n, key in enumerate(keys) if key >= self.start or key not in by_all)
        last_keys = torch.tensor(keys[first:], device="cpu")
        hidden = []
        start = self.start
        for path in self.paths:
            queries = torch.arange(start, path[-1] + 1, device="cpu")
            on_path = torch.isin(last_keys, torch.tensor(path, device="cpu"))
            in_future = last_keys > queries[:, None]  # Along a path, slot numbers only rise.
            hidden.append(in_future | ~on_path)
            start = path[-1] + 1
        return torch.cat(hidden)


class KernelCall(NamedTuple):
    """A tile as a kernel takes it."""

    queries: slice
    keys: Tensor | slice  # their slots
    mask: Any  # torch's kernels need none for a whole row, which is plainly causal.


def mostly_shared(paths: list[list[int]]) -> bool:
    """Whether whole rows would repeat so many queries that torch's kernels should take tiles."""
    slots = 1 + max(path[-1] for path in paths)
    repeated = sum(len(path) for path in paths) - slots
    return repeated > max(slots, LONG_PREFIX * (len(paths) - 1))


def cut_tiles(paths: list[list[int]], own_kernel: bool, start: int = 0) -> Iterator[Tile]:
    """Tiles in which each slot from `start` on asks once."""
    size = TILE if own_kernel else MASKED_TILE
    cost_of_a_call = size * size // 3  # counted in scores
    last = None  # It is held back, since the next tile may join it.
    for path in paths:
        position = bisect_left(path, start)  # The slots before this one have asked already.
        while position < len(path):
            stop = position + size
            if position == 0 and not own_kernel:
                stop = len(path)  # torch's kernels are fastest on a whole row, which needs no mask.
            seen = path[:stop]
            tile = Tile(start, seen[-1] + 1, [seen], set(seen))
            if last:
                joined = Tile(last.start, tile.end, [*last.paths, seen], last.keys | tile.keys)
                apart = last.scores + tile.scores + cost_of_a_call
                if joined.queries <= size and joined.scores <= apart:
                    tile = joined
                else:
                    yield last
            last = tile
            start = tile.end
            position = stop
    if last:
        yield last


FEW_KEYS = 256  # A tile with no more keys has small weights, which are worth keeping for backward.
LONGEST_IN_FP32 = 1024  # Past this, a tile's scores outgrow the cache, and torch's kernel wins.


class TiledPattern(AttentionPattern):
    """The pattern of a model that asks for our own kernel. Its `kernel` takes what ours cannot."""


def suits_own_kernel(pattern: AttentionPattern, dtype: torch.dtype, longest: int) -> bool:
    if not isinstance(pattern, TiledPattern) or pattern.needs_mask(longest):
        return False
    return dtype == torch.bfloat16 or (dtype == torch.float32 and longest <= LONGEST_IN_FP32)


class TiledRows(Rows):
    """The same as Rows, with tiles wherever they are faster than whole rows."""

    def __init__(self, paths: list[list[int]], device: torch.device | str, slots: int = 0) -> None:
        super().__init__(paths, device, slots)
        self.mostly_shared = mostly_shared(paths)
        self.calls: dict[tuple, list[KernelCall]] = {}  # Layers with one pattern share their tiles.

    def attend(
        self, pattern: AttentionPattern, layer: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        if self.mostly_shared or self.takes_own_kernel(pattern, q):
            return self.attend_in_tiles(pattern, q, k, v)
        return super().attend(pattern, layer, q, k, v)

    def takes_own_kernel(self, pattern: AttentionPattern, q: Tensor) -> bool:
        return q.is_cpu and suits_own_kernel(pattern, q.dtype, self.longest)

    def attend_in_tiles(self, pattern: AttentionPattern, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """If q is shorter than k, only the last slots ask."""
        own_kernel = self.takes_own_kernel(pattern, q)
        entry = (pattern, q.dtype, len(q))
        if entry not in self.calls:
            self.calls[entry] = plan_calls(self, pattern, own_kernel, len(k) - len(q), q.dtype)
        if own_kernel:
            return TiledAttention.apply(q, k, v, self.calls[entry]).flatten(1)
        outputs = []
        for queries, keys, mask in self.calls[entry]:
            tile_q = q[queries].transpose(0, 1)[None]  # [1, heads, queries, head_dim]
            tile_k = k[keys].transpose(0, 1)[None]  # [1, kv_heads, keys, head_dim]
            tile_v = v[keys].transpose(0, 1)[None]
            out = self.attend_in_block(pattern, tile_q, tile_k, tile_v, mask)
            outputs.append(out[0].transpose(0, 1).flatten(1))  # [queries, heads * head_dim]
        out = torch.cat(outputs)
        return out if len(out) == len(q) else F.pad(out, (0, 0, 0, len(q) - len(out)))  # on a Mac


def plan_calls(
    rows: Rows, pattern: AttentionPattern, own_kernel: bool, start: int, dtype: torch.dtype
) -> list[KernelCall]:
    calls = []
    for tile in cut_tiles(rows.paths, own_kernel, start):
        keys: Any = on_device(sorted(tile.keys), rows.positions.device)
        mask = None
        if own_kernel:
            if keys[0] + len(keys) == tile.end:  # With no gap, they need no gathering.
                keys = slice(int(keys[0]), tile.end)
            mask = torch.where(tile.unseen(), -torch.inf, 0)  # [queries, last keys]
        elif not tile.is_whole_row:
            queries = rows.positions[None, tile.start : tile.end]  # [1, queries]
            mask = pattern.mask(queries, rows.positions[keys], dtype)
            # A Mac could read the copy's source after it has been freed, unless we wait.
            unseen = tile.unseen().to(mask.device, non_blocking=mask.is_cuda)
            mask[..., -unseen.shape[1] :].masked_fill_(unseen, -torch.inf)
        calls.append(KernelCall(slice(tile.start - start, tile.end - start), keys, mask))
    return calls


class TiledAttention(torch.autograd.Function):
    """Our own kernel, on q [slots, heads, d], and k and v [slots, kv_heads, d].

    It is the idea of flash attention (Dao et al., 2022) in plain matmuls: only one tile's scores
    exist at a time, and backward computes them again. On a CPU that is faster than
    torch's kernel, except on long rows in fp32.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, calls: list[KernelCall]) -> Tensor:
        kv_heads = k.shape[1]
        result = empty(q, q.shape)
        out = by_kv_head(result, kv_heads)
        q = by_kv_head(q, kv_heads)
        k = k.transpose(0, 1)  # [kv_heads, slots, d]
        v = v.transpose(0, 1)
        kept = []
        for call in calls:
            tile = q[:, :, call.queries]  # [kv_heads, group, queries, d]
            weights = tile_weights(stacked(tile), k[:, call.keys], call)
            out[:, :, call.queries] = (weights @ v[:, call.keys]).view_as(tile)
            kept.append(weights if weights.shape[-1] <= FEW_KEYS else None)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.calls = calls
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        kv_heads, _, head_dim = k.shape
        result = empty(grad, grad.shape)
        grad_q = by_kv_head(result, kv_heads)
        grad = by_kv_head(grad, kv_heads)
        # Many tiles add to these two, so they are summed in fp32.
        grad_k = torch.zeros_like(k, dtype=torch.float32)
        grad_v = torch.zeros_like(v, dtype=torch.float32)
        for call, weights in zip(ctx.calls, kept, strict=True):
            tile = q[:, :, call.queries]
            queries = stacked(tile)
            keys = k[:, call.keys]
            if weights is None:
                weights = tile_weights(queries, keys, call)
            grad_out = stacked(grad[:, :, call.queries])
            grad_weights = grad_out @ v[:, call.keys].mT
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q[:, :, call.queries] = (grad_scores @ keys).view_as(tile)
            grad_k[:, call.keys] += grad_scores.mT @ queries
            grad_v[:, call.keys] += weights.mT @ grad_out
        result *= head_dim**-0.5
        grad_k *= head_dim**-0.5
        return result, grad_k.transpose(0, 1).to(k.dtype), grad_v.transpose(0, 1).to(v.dtype), None


def by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """The `group` query heads that share a KV head are stacked, so that no key is repeated."""
    return x.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)  # [kv_heads, group, slots, d]


def stacked(tile: Tensor) -> Tensor:
    return tile.contiguous().flatten(1, 2)  # [kv_heads, group * queries, d]


def tile_weights(queries: Tensor, keys: Tensor, call: KernelCall) -> Tensor:
    count, masked_keys = call.mask.shape
    # Scores are fp32. In Qwen 2 they run into the thousands, where bf16 has steps of 8 and more.
    scaled = keys.float() * keys.shape[-1] ** -0.5
    scores = queries.float() @ scaled.mT  # [kv_heads, group * queries, keys]
    scores.unflatten(1, (-1, count))[..., -masked_keys:].add_(call.mask)
    return scores.softmax(dim=-1).to(keys.dtype)
