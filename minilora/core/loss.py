"""From a batch to the loss of each trained token: -log p(token | the tokens before it).

The logits are [targets, vocab], and would be the largest tensor of a step. So the head sees only
the trained positions, and only a chunk of them at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .batch import Batch

LOGITS_IN_A_CHUNK = {"cpu": 2**23, "cuda": 2**26, "mps": 2**25}


def head_inputs(model: Any, batch: Batch) -> Tensor:
    hidden = model(batch.ids, batch.rows)  # [tokens, width]
    return hidden.index_select(0, batch.slots)  # [targets, width]


def token_logits(model: Any, batch: Batch) -> Tensor:
    """The fp32 logits that predict each trained token, all at once: [targets, vocab]."""
    return model.lm_head(head_inputs(model, batch)).float()


def plain_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, reduction="none")  # [targets]


def token_losses(model: Any, batch: Batch) -> Tensor:
    """The same as plain_losses(token_logits(model, batch), batch.targets), in far less memory."""
    return chunked_losses(model, batch)


def chunked_losses(model: Any, batch: Batch) -> Tensor:
    """Set-up may swap in an equal form that does not compute the logits a second time."""
    return map_logits(plain_losses, [model], batch)


def map_logits(function: Callable[..., Tensor], models: Sequence[Any], batch: Batch) -> Tensor:
    """function(logits of each model, ..., targets) for each chunk, joined into [targets, ...]."""

    def on_chunk(targets: Tensor, *hiddens: Tensor) -> Tensor:
        logits = []
        for model, hidden in zip(models, hiddens, strict=True):
            logits.append(model.lm_head(hidden).float())  # [chunk, vocab]
        return function(*logits, targets)

    hiddens = [head_inputs(model, batch) for model in models]
    size = chunk_size(sum(model.vocab for model in models), batch.ids.device.type)
    chunks = [tensor.split(size) for tensor in (batch.targets, *hiddens)]
    results = []
    for chunk in zip(*chunks, strict=True):
        # Checkpointing drops this chunk's logits now, and computes them again in backward.
        results.append(checkpoint(on_chunk, *chunk, use_reentrant=False))
    return torch.cat(results)


def chunk_size(vocab: int, device_kind: str) -> int:
    return max(64, LOGITS_IN_A_CHUNK[device_kind] // vocab)
