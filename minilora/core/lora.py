"""LoRA (Hu et al., 2021): keep a weight W frozen, and train an update B A of low rank beside it."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels


class LoRALinear(nn.Module):
    """base(x) + (alpha / rank) B A x. The base is only called, so it may be dense or quantised."""

    # The settings under which PEFT computes the same. A subclass that does not state them itself
    # is saved in a form that only it can load.
    peft_settings: ClassVar[dict[str, Any]] = {}

    def __init__(self, base: Any, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__()
        if isinstance(base, nn.Linear):
            base.requires_grad_(False)  # Our own linears are frozen from the start.
        self.base = base
        self.in_features = base.in_features
        self.out_features = base.out_features
        self.rank = rank
        self.alpha = alpha
        self.dropout = dropout
        self.enabled = True

        # A is drawn on the CPU, so that a seed gives the same start on every device.
        # Both are fp32, because bf16 keeps 8 significant bits and would round small updates away.
        device = next(base.parameters()).device
        bound = self.in_features**-0.5
        a = torch.empty(rank, self.in_features).uniform_(-bound, bound)
        self.lora_A = nn.Parameter(a.to(device))  # [rank, in_features]
        # B starts at zero, so that training starts from exactly the base model.
        b = torch.zeros(self.out_features, rank)
        self.lora_B = nn.Parameter(b.to(device))  # [out_features, rank]

    def forward(self, x: Tensor) -> Tensor:  # [..., in_features] -> [..., out_features]
        y = self.base(x)
        x = F.dropout(x, self.dropout, self.training)
        # We cast A and B, not x, because an fp32 copy of x would stay alive until backward.
        low = self.alpha / self.rank * F.linear(x, self.lora_A.to(x.dtype))  # [..., rank]
        return kernels.add_product(y, low, self.lora_B.to(x.dtype))  # y + low @ B.T

    def dense(self) -> Tensor:
        """The merged weight, W + (alpha / rank) B A. It is fp32, for the caller to round once."""
        a = self.lora_A.float()
        b = self.lora_B.float()
        return torch.addmm(dense_weight(self.base), b, a, alpha=self.alpha / self.rank)

    def prepare_weight(self, weight: Tensor) -> Tensor:
        """A subclass sees the fp32 W here before it is quantised, and returns the W to freeze."""
        return weight

    def __call__(self, *inputs: Any, **options: Any) -> Tensor:
        # This check stands outside forward(), so that it turns off a subclass's own terms too.
        if self.enabled:
            return super().__call__(*inputs, **options)
        return base_output(self, *inputs, **options)


def dense_weight(linear: Any) -> Tensor:
    """The fp32 matrix of any linear. One that is quantised has no .weight, but can rebuild it."""
    if hasattr(linear, "dense"):
        return linear.dense()
    return linear.weight.float()


def base_output(layer: Any, x: Tensor) -> Tensor:
    """What the linear gave before it was adapted."""
    y = layer.base(x)
    if hasattr(layer, "start_A"):
        # As in PiSSA, the first B A was taken out of W, so it is put back here.
        low = F.linear(x, layer.start_A.to(x.dtype))
        y = y + layer.alpha / layer.rank * F.linear(low, layer.start_B.to(x.dtype))
    return y
