"""A dense linear that is frozen unless it is told to train.

Like every layer here, it casts its weights to its input's dtype. That costs nothing for a frozen
weight, which has that dtype already, and it lets a trained weight stay in fp32. So there is no
autocast, and no two dtypes can clash.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .kernels import frozen_linear


class Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = False) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = frozen(out_features, in_features)
        self.bias = frozen(out_features) if bias else None

    def forward(self, x: Tensor) -> Tensor:  # [..., in_features] -> [..., out_features]
        if self.weight.requires_grad:
            return F.linear(x, self.weight.to(x.dtype), cast(self.bias, x.dtype))
        return frozen_linear(x, self.dense, self.bias)  # the same, and faster on some CPUs

    def dense(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.weight.to(dtype)


def frozen(*shape: int) -> nn.Parameter:
    """It starts with no values, since a checkpoint fills it."""
    return nn.Parameter(torch.empty(shape), requires_grad=False)


def cast(weight: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if weight is None else weight.to(dtype)
