"""What a layer computes, each in its plain form. The first of them is what makes QLoRA work.

Layers call these as `kernels.NAME`, so that set-up can swap in equal forms that are faster.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class FrozenMatmul(torch.autograd.Function):
    """x Wᵀ for a W that does not train. `dense(dtype)` gives W, and may have to dequantise it.

    Autograd would keep each dequantised W until backward, and so hold the whole model in floats
    after all. This keeps nothing, and asks for W again (Dettmers et al., 2023).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dense: Callable[[torch.dtype], Tensor]) -> Tensor:
        ctx.dense = dense
        return matmul(x, dense(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # W gets no gradient, but x does: the adapters of the layers before this one need it.
        return matmul(grad, ctx.dense(grad.dtype).T), None


def frozen_product(x: Tensor, linear: Any) -> Tensor:  # [..., in_features] -> [..., out_features]
    return FrozenMatmul.apply(x, linear.dense)


def add_product(y: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return y + F.linear(x, weight)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    # Of more dimensions, y may be a view, which autograd does not let us change in place.
    add = y.add_ if y.ndim == 2 else y.add
    return add(bias.to(y.dtype))


def matmul(x: Tensor, weight: Tensor) -> Tensor:
    # This is F.linear, which in torch 2.13 can abort on a Mac if the weight is transposed.
    return x @ weight.to(x.dtype).T


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """int8 [rows, width] @ int8 [width, columns]. fp32 holds such sums exactly up to 2²⁴."""
    return a.float() @ b.float()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x²) + eps) (Zhang and Sennrich, 2019)."""
    h = x.float()  # The squares could overflow in fp16.
    mean_square = h.square().mean(dim=-1, keepdim=True)
    return (h / (mean_square + eps).sqrt()).to(x.dtype) * weight


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The gated activation of Llama's MLP (Shazeer, 2020)."""
    return F.silu(gate) * up
