"""What the families share. Tokens are flat: [tokens, width], with no batch dimension.

Each layer casts its weights to its input's dtype. That costs nothing for a frozen weight, which
has that dtype already, and lets a trained one stay in fp32.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilora.kernels import FrozenMatmul, Normalise
from minilora.messages import InputError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ACTIVATIONS:
        raise InputError(f"activation {name!r} is not supported, only {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def frozen(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


def like(weight: Tensor | None, x: Tensor) -> Tensor | None:
    return None if weight is None else weight.to(x.dtype)


class Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = frozen(out_features, in_features)
        self.bias = frozen(out_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.requires_grad or torch.compiler.is_compiling():
            return F.linear(x, self.weight.to(x.dtype), like(self.bias, x))
        y = FrozenMatmul.apply(x, self.dense)
        return y if self.bias is None else y.add_(self.bias.to(x.dtype))

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.weight.to(dtype)


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = frozen(rows, width)

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)

    def dense(self) -> Tensor:
        return self.weight.float()


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float, affine: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = frozen(width) if affine else None
        self.bias = frozen(width) if affine else None

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], like(self.weight, x), like(self.bias, x), self.eps)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps, self.weight = eps, frozen(width)

    def forward(self, x: Tensor) -> Tensor:
        return Normalise.apply(x, self.eps) * self.weight.to(x.dtype)
