"""A frozen head and loss.plain_losses() in one, which never computes the logits twice.

Let z be the target's logit, and let `others` be the log of the summed exp of all other logits.
Then the loss is log(1 + exp(others - z)). Its gradient is the probability of those other tokens,
times the mean of their rows of W less the target's row. Both can be gathered from one block of the
vocabulary at a time, as in the online softmax of Milakov and Gimelshein (2018).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilora.core.batch import Batch
from minilora.core.device import rounded_up
from minilora.core.kernels import add_bias
from minilora.core.loss import head_inputs, map_logits, plain_losses
from minilora.fast.layers import matmul
from minilora.models.layers import Linear

# The tokens and the words of a block. On a CPU, a block's logits stay in the cache.
BLOCKS = {"cpu": (1024, 4096), "cuda": (2048, 32768), "mps": (2048, 16384)}


def chunked_losses(model: Any, batch: Batch) -> Tensor:
    head = model.lm_head
    if not is_frozen_linear(head):
        return map_logits(plain_losses, [model], batch)
    hidden = head_inputs(model, batch)
    count = len(hidden)
    spare = rounded_up(count, hidden.device) - count  # Only a Mac has any.
    hidden = F.pad(hidden, (0, 0, 0, spare))
    targets = F.pad(batch.targets, (0, spare))
    return FrozenHeadLoss.apply(hidden, head.weight, head.bias, targets)[:count]


def is_frozen_linear(head: nn.Module) -> bool:
    """Any other head, even a subclass, may compute more than x @ W.T + bias."""
    trains = any(param.requires_grad for param in head.parameters())
    return type(head) in (Linear, nn.Linear) and not trains


class FrozenHeadLoss(torch.autograd.Function):
    """A token's gradient needs nothing from later but a scalar factor, so forward forms it."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        tokens, words = BLOCKS.get(hidden.device.type, BLOCKS["cpu"])
        wanted = ctx.needs_input_grad[0]

        odds = []
        directions = []
        for chunk, target in zip(hidden.split(tokens), targets.split(tokens), strict=True):
            log_odds, mean_row = against_target(chunk, weight, bias, target, words, wanted)
            odds.append(log_odds[:, 0])
            if wanted:
                directions.append(mean_row.sub_(weight[target]).to(hidden.dtype))  # [chunk, width]
        log_odds = torch.cat(odds)
        if wanted:
            # The probability stays in fp32. For a sure token, fp16 would keep few of its bits.
            ctx.save_for_backward(torch.cat(directions), log_odds.sigmoid())
        return F.softplus(log_odds)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        directions, of_others = ctx.saved_tensors
        # We multiply in fp32, because `grad` carries the loss scale, which may not fit in fp16.
        scaled = directions.float() * (of_others * grad)[:, None]
        return scaled.to(directions.dtype), None, None, None


def against_target(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, words: int, wanted: bool
) -> tuple[Tensor, Tensor]:
    """others - z [tokens, 1], and if it is `wanted`, the others' mean row [tokens, width]."""
    mean_row = torch.zeros_like(hidden, dtype=torch.float32)
    target_logit = hidden.new_zeros(len(hidden), 1)
    others = mean_row.new_full((len(hidden), 1), -torch.inf)
    for start in range(0, len(weight), words):
        rows = weight[start : start + words]
        biases = None if bias is None else bias[start : start + words]
        logits = add_bias(matmul(hidden, rows), biases)  # [tokens, words]

        # A target that lies in this block is noted, and then taken out.
        offset = targets[:, None] - start
        column = offset.clamp(0, len(rows) - 1)
        is_here = column == offset
        found = logits.gather(1, column)
        target_logit = torch.where(is_here, found, target_logit)
        logits.scatter_(1, column, found.masked_fill(is_here, torch.finfo(logits.dtype).min))

        p = logits.softmax(dim=-1, dtype=torch.float32)
        # Any word's logit less its log p is the log of the block's sum. The largest is most exact.
        of_block = logits.amax(dim=-1, keepdim=True) - p.amax(dim=-1, keepdim=True).log()
        others = torch.logaddexp(others, of_block)
        if wanted:
            share = (of_block - others).exp()  # this block's, among the blocks so far
            mean_row.lerp_(matmul(p.to(rows.dtype), rows.T).float(), share)
    return others - target_logit, mean_row
