"""LoRA+ (Hayou et al., 2024): B learns at a higher rate than A.

python examples/lora_plus.py train --model smollm2-135m --lr 2e-4 --output runs/lora-plus
"""

import sys

import torch
from torch import nn

import minilora

RATIO = 16  # B's rate over A's


def lora_plus(named_parameters: dict[str, nn.Parameter], lr: float) -> torch.optim.Optimizer:
    fast = []
    slow = []
    for name, param in named_parameters.items():
        if name.endswith("lora_B"):
            fast.append(param)
        else:
            slow.append(param)
    # The schedule scales each group's own rate, so the ratio holds at every step.
    groups = [{"params": slow, "lr": lr}, {"params": fast, "lr": RATIO * lr}]
    return torch.optim.AdamW(groups, weight_decay=0.0)


if __name__ == "__main__":
    sys.exit(minilora.main(optimizer=lora_plus))
