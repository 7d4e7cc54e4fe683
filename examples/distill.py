"""Distillation (Hinton et al., 2015): learn a larger model's odds for every token, and not only
the token that the data has.

    python examples/distill.py train --model smollm2-135m-instruct --teacher smollm2-360m-instruct
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import minilora

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Distill(minilora.Objective):
    """KL(teacher || student), for each trained token."""

    def __init__(self, teacher_name: str) -> None:
        self.teacher_name = teacher_name
        # A run records this name, so it cannot be resumed with another teacher by mistake.
        self.__name__ = f"Distill from {Path(teacher_name).name}"

    def start(self, loaded: Any) -> None:
        student = loaded.model
        dtype = DTYPES[student.dtype]
        teacher = minilora.load(self.teacher_name, device=str(student.device), dtype=dtype)
        if teacher.tokenizer.vocab != loaded.tokenizer.vocab:
            raise minilora.InputError("The teacher has other tokens. Give another --teacher.")
        self.teacher = teacher.model
        self.vocab = loaded.tokenizer.size  # Either model may have spare logits beyond these.

    def loss(self, model: nn.Module, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        losses = minilora.map_logits(self.chunk_losses, [model, self.teacher], batch)
        divergence, cross_entropy = losses.sum(dim=0)
        return divergence, {"cross_entropy": cross_entropy}

    def chunk_losses(self, student: Tensor, teacher: Tensor, targets: Tensor) -> Tensor:
        """Two sets of logits [chunk, vocab] -> two losses for each token [chunk, 2]."""
        log_p = teacher[:, : self.vocab].log_softmax(dim=-1)
        log_q = student[:, : self.vocab].log_softmax(dim=-1)
        divergence = (log_p.exp() * (log_p - log_q)).sum(dim=-1)
        cross_entropy = F.nll_loss(log_q.detach(), targets, reduction="none")
        return torch.stack([divergence, cross_entropy], dim=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--teacher", default="smollm2-360m-instruct")
    own, rest = parser.parse_known_args()
    sys.exit(minilora.main(rest, objective=Distill(own.teacher)))
