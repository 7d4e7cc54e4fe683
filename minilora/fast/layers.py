"""Products by the fastest library, and backward passes that keep less than autograd's.

Under torch.compile the plain equations run, since the compiler fuses them itself.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minilora.fast.heap import empty, scratch

WORTH_PADDING = 4e8  # In a product with fewer multiplications, the copy costs what it saves.
HAS_FUSED_NORM = ("cuda",)
CACHED_WEIGHTS = 2**19  # how many weights stay in the cache between their cast and their product


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T outside autograd, by the fastest library for this CPU."""
    if weight.dtype == torch.int8:
        return product_in_blocks(x, weight) if are_few(x) else matmul(x, cast(weight, x.dtype))
    if x.is_cpu and x.dtype == torch.float32:
        if prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, None, "none", [], "")
        # For a few rows, as in generation, MKL is up to twice as fast with the weight first.
        few_rows = x.ndim == 2 and 4 <= len(x) <= 48
        if few_rows and torch.backends.mkl.is_available():
            return (weight @ x.T).T.contiguous()
    if x.is_cpu and x.dtype == torch.bfloat16 and x.ndim == 2:
        # oneDNN takes up to a third longer over 511 rows than over 512, so a large x is padded.
        missing = -len(x) % 16
        if missing and len(x) > 256 and len(x) * weight.numel() > WORTH_PADDING:
            # Unlike a slice, the resized tensor is no view, so the caller may change it in place.
            return matmul(F.pad(x, (0, 0, 0, missing)), weight).resize_(len(x), len(weight))
    return torch.matmul(x, weight.T, out=empty(x, (*x.shape[:-1], len(weight))))


def cast(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """For one product. A GPU's allocator leaves no holes, so it needs no scratch."""
    if not codes.is_cpu:
        return codes.to(dtype)
    if codes.stride(0) < codes.stride(1):  # It stays transposed, since that copies far faster.
        return cast(codes.T, dtype).T
    return scratch(codes.shape, dtype).copy_(codes)


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """In place, since two more tensors of y's size would leave holes in the heap."""
    return y.addmm_(x, weight.T) if y.ndim == 2 else y + F.linear(x, weight)


@functools.cache
def prefers_onednn() -> bool:
    """torch's fp32 matmul is MKL's, which runs at half speed on AMD's AVX-512 cores."""
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()  # An older torch cannot tell.
    amd = bool(features.get("sse4a"))  # Only AMD has these instructions.
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return amd and avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def are_few(x: Tensor, most: int = 64) -> bool:
    return x.is_cpu and x.ndim == 2 and 0 < len(x) <= most and not torch.is_grad_enabled()


def product_in_blocks(x: Tensor, codes: Tensor) -> Tensor:
    """x @ codes.T. Casting a block at a time saves writing all of W to memory and reading it."""
    blocks = codes.split(max(1, CACHED_WEIGHTS // x.shape[1]))
    return torch.cat([product_by_threads(x, cast(block, x.dtype)) for block in blocks], dim=1)


def product_by_threads(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, where each thread takes the rows of W that it has just cast.

    Reading them from another core's cache can make the whole product three times slower.
    """
    threads = torch.get_num_threads()
    suits = len(x) < 4 and x.dtype == torch.float32 and weight.is_contiguous()
    if not suits or len(weight) % threads:
        return matmul(x, weight)
    shares = weight.unflatten(0, (threads, -1))  # [threads, share, in_features]
    y = torch.bmm(x.expand(threads, -1, -1), shares.mT)  # [threads, rows, share]
    return y.transpose(0, 1).flatten(1)  # [rows, out_features]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.device.type in HAS_FUSED_NORM or weight.requires_grad or torch.compiler.is_compiling():
        return F.rms_norm(x, weight.shape, weight, eps)
    return FrozenNorm.apply(x, weight, eps)


class FrozenNorm(torch.autograd.Function):
    """For backward, it keeps only x as it is. Autograd would keep an fp32 copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        mean_square = x.float().norm(dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()  # [tokens, 1]
        ctx.save_for_backward(x, weight, scale)
        return torch.mul(x, scale, out=empty(x, x.shape)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        h = x * scale  # in fp32
        g = (grad * weight).float()
        # The length of x does not matter, so the part of the gradient along x is taken off.
        along = (g * h).mean(dim=-1, keepdim=True)
        across = g.addcmul_(h, along, value=-1)  # g - h * along
        return across.mul_(scale).to(x.dtype), None, None


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up if torch.compiler.is_compiling() else SwiGLU.apply(gate, up)


class SwiGLU(torch.autograd.Function):
    """Computing silu(gate) again in backward saves a quarter of what an MLP keeps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu_times(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.mul(grad, up, out=empty(up, up.shape))
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu_times(gate, grad)


def silu_times(gate: Tensor, factor: Tensor) -> Tensor:
    return torch.ops.aten.silu(gate, out=empty(gate, gate.shape)).mul_(factor)
