"""Hand-written forward and backward passes, where they beat autograd in time or memory.

Each computes what its docstring says and nothing else, and has a plain twin in the tests.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 128  # queries whose scores exist at once


@functools.cache
def prefers_onednn() -> bool:
    """torch's fp32 matmul is MKL's, which runs at half speed on AMD's AVX-512 cores."""
    info = Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return amd and wide and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd."""
    if x.is_cpu and x.dtype == torch.float32:
        if prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
        # For a few rows, as in generation, MKL is up to twice as fast with the weight first.
        if 4 <= len(x) <= 48 and torch.backends.mkl.is_available():
            return (weight @ x.T).T.contiguous()
    return F.linear(x, weight)


class FrozenMatmul(torch.autograd.Function):
    """x @ W.T, where `dense(dtype)` gives W. Autograd would keep a dequantised W until backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dense: Callable[[torch.dtype], Tensor]) -> Tensor:
        ctx.dense = dense
        return matmul(x, dense(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return matmul(grad, ctx.dense(grad.dtype).T), None


class Normalise(torch.autograd.Function):
    """x / sqrt(mean(x²) + eps), worked out in fp32. It keeps its output, and no fp32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        h = x.float()
        scale = h.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        y = (h * scale).to(x.dtype)
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        h, g = y.float(), grad.float()
        along = (g * h).mean(-1, keepdim=True)
        return torch.addcmul(g, h, along, value=-1).mul_(scale).to(y.dtype), None


class SwiGLU(torch.autograd.Function):
    """silu(gate) * up. Recomputing silu(gate) saves a quarter of what an MLP keeps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def tile_weights(q: Tensor, k: Tensor, start: int, end: int) -> tuple[Tensor, Tensor]:
    """A tile's scaled queries [B, group * Q, d], and their attention weights [B, group * Q, K]."""
    tile = (q[:, :, :, start:end] * q.shape[-1] ** -0.5).reshape(len(k), -1, q.shape[-1])
    scores = tile @ k[:, :end].mT
    future = q.new_full((end - start, end - start), -torch.inf).triu_(1)
    scores.view(len(k), -1, end - start, end)[..., start:] += future
    return tile, scores.softmax(-1)


class TiledAttention(torch.autograd.Function):
    """Causal attention on [rows, heads, length, d], a tile of queries at a time.

    It is flash attention's idea in plain matmuls: backward recomputes each tile's weights. For
    bf16 on a CPU it takes about half the time of torch's kernel.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        q, k, v = q.unflatten(1, (k.shape[1], -1)), k.flatten(0, 1), v.flatten(0, 1)
        out = torch.empty_like(q)  # [rows, kv_heads, group, length, d]
        for start in range(0, length := k.shape[1], TILE):
            _, p = tile_weights(q, k, start, end := min(start + TILE, length))
            out[:, :, :, start:end] = (p @ v[:, :end]).view_as(q[:, :, :, start:end])
        return out.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        q, k, v = ctx.saved_tensors
        shape, (q, grad) = k.shape, (x.unflatten(1, (k.shape[1], -1)) for x in (q, grad))
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        dq, dk, dv = torch.empty_like(q), k.new_zeros(k.shape).float(), v.new_zeros(v.shape).float()
        for start in range(0, length := k.shape[1], TILE):
            tile, p = tile_weights(q, k, start, end := min(start + TILE, length))
            g = grad[:, :, :, start:end].reshape(tile.shape)
            dscores = torch._softmax_backward_data(g @ v[:, :end].mT, p, -1, p.dtype)
            dq[:, :, :, start:end] = (dscores @ k[:, :end]).view_as(q[:, :, :, start:end])
            dk[:, :end] += dscores.mT @ tile
            dv[:, :end] += p.mT @ g
        dq = dq.mul_(q.shape[-1] ** -0.5).flatten(1, 2)
        return dq, dk.to(k.dtype).view(shape), dv.to(v.dtype).view(shape)
