"""Our own attention kernel, for bf16 on a CPU, where it takes half the time of torch's.

It is the idea of flash attention (Dao et al., 2022) in plain matmuls: only one tile's scores exist
at a time, and backward computes them again. A first reading can skip this file.
"""

from typing import Any

import torch
from torch import Tensor

from .tiles import Call, gather

FEW_KEYS = 256  # A tile with no more keys has small weights, which are worth keeping for backward.


class TiledAttention(torch.autograd.Function):
    """attention.plain_attention() on slots: q [slots, heads, d], k and v [slots, kv_heads, d]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, calls: list[Call]) -> Tensor:
        _, kv_heads, head_dim = k.shape
        result = q.new_empty(q.shape)
        out = by_kv_head(result, kv_heads)
        q = by_kv_head(q, kv_heads)
        k = k.transpose(0, 1) * head_dim**-0.5  # [kv_heads, slots, d]
        v = v.transpose(0, 1)
        kept = []
        for call in calls:
            tile = q[:, :, call.queries]  # [kv_heads, group, queries, d]
            weights = tile_weights(tile.flatten(1, 2), gather(k, call.keys), call)
            out[:, :, call.queries] = (weights @ gather(v, call.keys)).view_as(tile)
            kept.append(weights if weights.shape[-1] <= FEW_KEYS else None)
        ctx.save_for_backward(q, k, v, *kept)
        ctx.calls = calls
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *kept = ctx.saved_tensors
        kv_heads, _, head_dim = k.shape
        result = grad.new_empty(grad.shape)
        grad_q = by_kv_head(result, kv_heads)
        grad = by_kv_head(grad, kv_heads)
        # Many tiles add to these two, so they are summed in fp32.
        grad_k = torch.zeros_like(k, dtype=torch.float32)
        grad_v = torch.zeros_like(v, dtype=torch.float32)
        for call, weights in zip(ctx.calls, kept, strict=True):
            tile = q[:, :, call.queries]
            queries = tile.flatten(1, 2)  # [kv_heads, group * queries, d]
            keys = gather(k, call.keys)
            if weights is None:
                weights = tile_weights(queries, keys, call)
            grad_out = grad[:, :, call.queries].flatten(1, 2)
            grad_weights = grad_out @ gather(v, call.keys).mT
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
            grad_q[:, :, call.queries] = (grad_scores @ keys).view_as(tile)
            add_to_keys(grad_k, call.keys, grad_scores.mT @ queries)
            add_to_keys(grad_v, call.keys, weights.mT @ grad_out)
        grad_k *= head_dim**-0.5
        return result, grad_k.transpose(0, 1).to(k.dtype), grad_v.transpose(0, 1).to(v.dtype), None


def by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """The `group` query heads that share a KV head are stacked, so that no key is repeated."""
    return x.unflatten(1, (kv_heads, -1)).permute(1, 2, 0, 3)  # [kv_heads, group, slots, d]


def tile_weights(queries: Tensor, keys: Tensor, call: Call) -> Tensor:
    assert call.mask is not None
    count, masked_keys = call.mask.shape
    scores = queries @ keys.mT  # [kv_heads, group * queries, keys]
    scores.unflatten(1, (-1, count))[..., -masked_keys:].add_(call.mask)
    return scores.softmax(dim=-1)


def add_to_keys(total: Tensor, keys: list[slice], values: Tensor) -> None:
    """The reverse of gather()."""
    sizes = [some.stop - some.start for some in keys]
    for some, piece in zip(keys, values.split(sizes, dim=1), strict=True):
        total[:, some].add_(piece)
