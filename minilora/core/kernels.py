"""Hand-written forward and backward passes, where they beat autograd in time or memory.

Each follows the plain form that it equals, and a test holds it to that form. Under torch.compile
the plain forms run, since the compiler fuses them itself. A first reading can skip this file.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WORTH_PADDING = 4e8  # In a product with fewer multiplications, the copy costs what it saves.
HAS_FUSED_NORM = ("cuda",)

Dense = Callable[[torch.dtype], Tensor]  # gives a frozen weight in the dtype that is asked for


def on_device(values: list, device: torch.device | str) -> Tensor:
    """torch.tensor(values).to(device). A copy from pinned memory does not make the host wait."""
    pinned = torch.device(device).type == "cuda" and torch.cuda.is_available()
    return torch.tensor(values, pin_memory=pinned).to(device, non_blocking=pinned)


def settle_mkl() -> None:
    """Make this process's first call to MKL's vector maths (cos, exp, sqrt, ...) on one thread.

    That call picks MKL's kernels without a lock. A second thread that arrives meanwhile can get a
    coarse kernel: RoPE's cos is then off by 2e-4 in its half of the rows, and the logits by 1e-3.
    PyTorch tracks this in https://github.com/pytorch/pytorch/issues/188792.
    """
    torch.zeros(1, device="cpu").cos()


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear(x, weight, bias) outside autograd, by the fastest library for this CPU."""
    if x.is_cpu and x.dtype == torch.float32:
        if prefers_onednn():
            return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
        # For a few rows, as in generation, MKL is up to twice as fast with the weight first.
        few_rows = x.ndim == 2 and 4 <= len(x) <= 48
        if few_rows and bias is None and torch.backends.mkl.is_available():
            return (weight @ x.T).T.contiguous()
    if x.is_cpu and x.dtype == torch.bfloat16 and x.ndim == 2:
        # oneDNN takes up to a third longer over 511 rows than over 512, so a large x is padded.
        missing = -len(x) % 16
        if missing and len(x) > 256 and len(x) * weight.numel() > WORTH_PADDING:
            padded = torch.cat([x, x.new_zeros(missing, x.shape[1])])
            # Unlike a slice, the resized tensor is no view, so the caller may change it in place.
            return F.linear(padded, weight, bias).resize_(len(x), len(weight))
    if not x.is_cpu and bias is None and not weight.is_contiguous():
        # On a Mac, torch 2.13's F.linear can abort on a transposed bf16 weight.
        return x @ weight.T
    return F.linear(x, weight, bias)


@functools.cache
def prefers_onednn() -> bool:
    """torch's fp32 matmul is MKL's, which runs at half speed on AMD's AVX-512 cores."""
    if not hasattr(torch.cpu, "get_capabilities"):  # An older torch cannot tell the maker.
        return False
    amd = bool(torch.cpu.get_capabilities().get("sse4a"))  # Only AMD has these instructions.
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return amd and avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def frozen_linear(x: Tensor, dense: Dense, bias: Tensor | None) -> Tensor:
    """x @ W.T + bias, for a W that does not train."""
    if torch.compiler.is_compiling():
        return add_bias(F.linear(x, dense(x.dtype)), bias)
    return add_bias(FrozenMatmul.apply(x, dense), bias)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    if y.ndim != 2:  # Then y may be a view, which autograd does not let us change in place.
        return y + bias.to(y.dtype)
    return y.add_(bias.to(y.dtype))


class FrozenMatmul(torch.autograd.Function):
    """Autograd would keep a dequantised W until backward. This asks for W again instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dense: Dense) -> Tensor:
        ctx.dense = dense
        return matmul(x, dense(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return matmul(grad, ctx.dense(grad.dtype).T), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """plain_normalise(x) * weight. On CUDA, torch has one kernel for all of it, each way."""
    if x.device.type in HAS_FUSED_NORM:
        return F.rms_norm(x, weight.shape, weight, eps)
    return normalise(x, eps) * weight


def plain_normalise(x: Tensor, eps: float) -> Tensor:
    h = x.float()  # The squares could overflow in fp16.
    mean_square = h.square().mean(dim=-1, keepdim=True)
    return (h / (mean_square + eps).sqrt()).to(x.dtype)


def normalise(x: Tensor, eps: float) -> Tensor:
    if torch.compiler.is_compiling():
        return plain_normalise(x, eps)
    return Normalise.apply(x, eps)


class Normalise(torch.autograd.Function):
    """For backward, it keeps only its output. Autograd would keep an fp32 copy of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        h = x.to(torch.float32, copy=True)
        mean_square = h.norm(dim=-1, keepdim=True).square_().div_(x.shape[-1])
        scale = mean_square.add_(eps).rsqrt_()  # [tokens, 1]
        y = h.mul_(scale).to(x.dtype)
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, scale = ctx.saved_tensors
        h = y.float()
        g = grad.float()
        # The length of x does not matter, so the part of the gradient along x is taken off.
        along = (g * h).mean(dim=-1, keepdim=True)
        across = torch.addcmul(g, h, along, value=-1)  # g - h * along
        return across.mul_(scale).to(y.dtype), None


def plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return plain_swiglu(gate, up)
    return SwiGLU.apply(gate, up)


class SwiGLU(torch.autograd.Function):
    """Computing silu(gate) again in backward saves a quarter of what an MLP keeps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
        grad_up = F.silu(gate).mul_(grad)
        return grad_gate, grad_up
