"""PiSSA (Meng et al., 2024): train a weight's largest singular directions, and freeze the rest.

    python examples/pissa.py train --model smollm2-135m --alpha 16 --output runs/pissa

minilora sees that the first B A was taken out of the weight. So it saves the change since then,
which is plain LoRA of twice the rank on the original model.
"""

import sys

import torch
from torch import Tensor

import minilora


class PiSSALinear(minilora.LoRALinear):
    peft_settings = {}  # Only the start differs from plain LoRA.

    def prepare_weight(self, weight: Tensor) -> Tensor:
        if self.rank > min(weight.shape):
            raise minilora.InputError(f"PiSSA needs a --rank of at most {min(weight.shape)} here.")
        scale = self.alpha / self.rank
        u, singular_values, vh = torch.linalg.svd(weight, full_matrices=False)
        # A and B each take the square root, so that scale * B A is the top of the SVD.
        root = (singular_values[: self.rank] / scale).sqrt()  # [rank]
        self.lora_A.copy_(root[:, None] * vh[: self.rank])
        self.lora_B.copy_(u[:, : self.rank] * root)
        # What is left is smaller than the weight was, so it loses less to --quant.
        return weight - scale * self.lora_B @ self.lora_A


if __name__ == "__main__":
    sys.exit(minilora.main(layer=PiSSALinear))
