"""The layers that the families share. Tokens are flat: [tokens, width], with no batch dimension.

Each casts its weights to its input's dtype. That costs nothing for a frozen weight, which has that
dtype already, and it lets a trained weight stay in fp32.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core import kernels
from ..errors import InputError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def frozen(*shape: int) -> nn.Parameter:
    """It starts with no values, since a checkpoint fills it."""
    return nn.Parameter(torch.empty(shape), requires_grad=False)


def cast(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if weight is None else weight.to(dtype)


class Linear(nn.Module):
    """It is frozen unless it is told to train."""

    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = frozen(out_features, in_features)
        self.bias = frozen(out_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:  # [..., in_features] -> [..., out_features]
        if self.weight.requires_grad:
            return F.linear(x, self.dense(x.dtype), cast(self.bias, x.dtype))
        return kernels.add_bias(kernels.frozen_product(x, self), self.bias)

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.weight.to(dtype)


class Embedding(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = frozen(count, width)

    def forward(self, ids: Tensor) -> Tensor:  # [tokens] -> [tokens, width]
        return F.embedding(ids, self.weight)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = frozen(width)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight.to(x.dtype), self.eps)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float, affine: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = frozen(width) if affine else None
        self.bias = frozen(width) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        weight = cast(self.weight, x.dtype)
        bias = cast(self.bias, x.dtype)
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise InputError(f"activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
