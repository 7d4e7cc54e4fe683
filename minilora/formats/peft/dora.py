"""What an adapter with use_dora computes, so that it loads without the class that trained it."""

from typing import Any

import torch
from torch import Tensor, nn

from minilora.core.lora import LoRALinear


class DoRALinear(LoRALinear):
    """Each row of the merged weight is scaled to a trained length (Liu et al., 2024)."""

    peft_settings = {"use_dora": True}

    def __init__(self, base: Any, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__(base, rank, alpha, dropout)
        self.lora_magnitude_vector = nn.Parameter(torch.empty(self.out_features))  # It is loaded.

    def gain(self, merged: Tensor) -> Tensor:  # [out_features]
        return self.lora_magnitude_vector / merged.detach().norm(dim=1)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain(super().dense())
        y = super().forward(x) * gain.to(x.dtype)
        if self.base.bias is None:
            return y
        return y + (self.base.bias * (1 - gain)).to(x.dtype)  # The bias is not to be scaled.

    def dense(self) -> Tensor:
        merged = super().dense()
        return merged * self.gain(merged)[:, None]
