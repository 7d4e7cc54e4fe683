"""Cross-entropy for each trained token, a chunk at a time, so that full logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from minilora.kernels import matmul

LOGITS_IN_A_CHUNK = {"cpu": 2**23, "cuda": 2**26, "mps": 2**25}


def chunk_size(vocab: int, device_kind: str) -> int:
    return max(64, LOGITS_IN_A_CHUNK.get(device_kind, 2**23) // vocab)


class FrozenHeadLoss(torch.autograd.Function):
    """d loss / d hidden is (softmax - one-hot) @ weight, so it is formed while the logits exist."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, size: int) -> Tensor:
        losses, gradients = [], []
        for h, target in zip(hidden.split(size), targets[:, None].split(size), strict=True):
            log_p = matmul(h, weight).log_softmax(-1, dtype=torch.float32)  # [chunk, vocab]
            picked = log_p.gather(1, target)
            losses.append(-picked[:, 0])
            if ctx.needs_input_grad[0]:
                error = log_p.exp_().scatter_(1, target, picked.expm1())
                gradients.append(matmul(error.to(weight.dtype), weight.T))  # [chunk, hidden]
        if gradients:
            ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (unscaled,) = ctx.saved_tensors
        # In fp32: `grad` carries the loss scale, which may not fit in fp16 by itself.
        return (unscaled.float() * grad[:, None]).to(unscaled.dtype), None, None, None


def cross_entropy(hidden: Tensor, head: nn.Module, targets: Tensor, vocab: int) -> Tensor:
    """hidden [n, width] and targets [n] -> fp32 losses [n]."""
    size = chunk_size(vocab, hidden.device.type)
    weight = getattr(head, "weight", None)  # a wrapped head has none
    if weight is not None and not weight.requires_grad:
        return FrozenHeadLoss.apply(hidden, weight, targets, size)

    def plain(h: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(head(h).float(), target, reduction="none")

    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([checkpoint(plain, h, t, use_reentrant=False) for h, t in chunks])
