"""DPO (Rafailov et al., 2023): make the better of two answers likelier, against the base model.

    python examples/dpo.py train --model smollm2-135m-instruct --data pairs.jsonl

Each row has a `prompt`, a `chosen` answer and a `rejected` one, all as text. It is the short form
of `--objective dpo`, to copy and change.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minilora

BETA = 0.1


def log_likelihoods(model: nn.Module, batch: Any) -> Tensor:
    """log p(answer | prompt) for each example: [examples]."""
    losses = minilora.token_losses(model, batch)
    return -torch.stack([of_example.sum() for of_example in losses.split(batch.counts)])


class DPO(minilora.Objective):
    def rows(self, row: dict[str, Any]) -> list[dict[str, Any]]:
        # The two stay side by side in one pass, where they share the prompt's computation.
        return [
            {"prompt": row["prompt"], "response": row["chosen"]},
            {"prompt": row["prompt"], "response": row["rejected"]},
        ]

    def count(self, examples: list[minilora.Example]) -> int:
        return len(examples) // 2

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        # With LoRA off, the model is its own reference, so that costs no memory.
        with torch.no_grad(), minilora.lora_disabled(model):
            reference = log_likelihoods(model, batch)
        rewards = BETA * (log_likelihoods(model, batch) - reference)
        chosen, rejected = rewards.view(-1, 2).unbind(dim=1)  # each [pairs]
        margins = chosen - rejected
        return -F.logsigmoid(margins).sum(), {"reward_accuracy": (margins > 0).sum()}


if __name__ == "__main__":
    sys.exit(minilora.main(objective=DPO()))
