"""DoRA (Liu et al., 2024): LoRA sets the direction of each row of a weight, and a trained vector
sets its length.

    python examples/dora.py train --model smollm2-135m --output runs/dora
"""

import sys

from torch import Tensor, nn

import minilora


class DoRALinear(minilora.LoRALinear):
    """m * V / |V| row by row, where V = W + (alpha / rank) B A."""

    # PEFT has this layer. With its setting, and its name for m, PEFT loads the saved adapter.
    peft_settings = {"use_dora": True}

    def __init__(self, base: nn.Module, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__(base, rank, alpha, dropout)
        # m starts as the length of each row, so that training starts from the base model.
        lengths = base.dense().norm(dim=1)  # [out_features]
        self.lora_magnitude_vector = nn.Parameter(lengths)

    def gain(self) -> Tensor:
        """m / |V|. As in the paper, no gradient flows through the norm."""
        lengths = super().dense().detach().norm(dim=1)
        return self.lora_magnitude_vector / lengths

    def forward(self, x: Tensor) -> Tensor:
        bias = 0 if self.base.bias is None else self.base.bias
        unscaled = super().forward(x) - bias  # V x
        return unscaled * self.gain().to(x.dtype) + bias

    def dense(self) -> Tensor:
        """This is the matrix that a merged model gets."""
        return super().dense() * self.gain()[:, None]


if __name__ == "__main__":
    sys.exit(minilora.main(layer=DoRALinear))
