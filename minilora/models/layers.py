"""The layers that the families share. Tokens are flat: [tokens, width], with no batch dimension."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from minilora.core.kernels import rms_norm, swiglu
from minilora.core.linear import cast, frozen
from minilora.errors import InputError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


class Embedding(nn.Module):
    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.weight = frozen(count, width)

    def forward(self, ids: Tensor) -> Tensor:  # [tokens] -> [tokens, width]
        return F.embedding(ids, self.weight)

    def dense(self) -> Tensor:
        return self.weight.float()


class RMSNorm(nn.Module):
    """weight * x / sqrt(mean(x²) + eps) (Zhang and Sennrich, 2019)."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = frozen(width)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps)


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


def gated_activation(name: str) -> Callable[[Tensor, Tensor], Tensor]:
    """activation(gate) * up (Shazeer, 2020). The usual one, SwiGLU, has a form that keeps less."""
    if name in ("silu", "swish"):
        return swiglu
    return partial(gated, activation(name))


def gated(function: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return function(gate) * up
