"""A frozen head and loss.plain_losses() in one, which never computes the logits twice.

Let z be the target's logit, and let `others` be the log of the summed exp of all other logits.
Then the loss is log(1 + exp(others - z)). The gradient of `others` is the mean of those tokens'
rows of W, weighted by their probabilities. Both can be gathered from one block of the vocabulary
at a time, as in the online softmax of Milakov and Gimelshein (2018).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minilora.core.batch import Batch
from minilora.core.device import on_device, rounded_up
from minilora.core.kernels import add_bias
from minilora.core.loss import head_inputs, map_logits, plain_losses
from minilora.fast.layers import matmul
from minilora.models.decoder import unwrapped
from minilora.models.layers import Linear
from minilora.models.tokens import TrainedTokens

# The tokens and the words of a block. On a CPU, a block's logits stay in the cache.
BLOCKS = {"cpu": (1024, 1536), "cuda": (2048, 32768), "mps": (2048, 16384)}
FEW_ROWS = 256  # The logits of this many trained rows are small enough to be kept for backward.
NEVER = -3e4  # a logit that gives no probability, and that fp16 can still add to


def chunked_losses(model: Any, batch: Batch) -> Tensor:
    head = model.lm_head
    if not is_frozen_linear(head):
        return map_logits(plain_losses, [model], batch)
    hidden = head_inputs(model, batch).float()  # Its gradient is a difference, so it is fp32.
    count = len(hidden)
    spare = rounded_up(count, hidden.device) - count  # Only a Mac has any.
    hidden = F.pad(hidden, (0, 0, 0, spare))
    targets = F.pad(batch.targets, (0, spare))

    weight = unwrapped(head).weight
    bias = unwrapped(head).bias
    z = torch.linalg.vecdot(hidden, weight[targets].float())  # [targets]
    if isinstance(head, TrainedTokens):
        # Their frozen rows are out of date, so the trained ones stand in for them.
        ids = on_device(head.token_ids, hidden.device)
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        logits = F.linear(hidden, head.rows.float())  # [targets, trained rows]
        is_target = targets[:, None] == ids
        z = torch.where(is_target.any(dim=1), (logits * is_target).sum(dim=1), z)
        of_trained = (logits + bias[ids]).masked_fill(is_target, NEVER).logsumexp(dim=1)
        of_frozen = Others.apply(hidden, weight, bias.index_fill(0, ids, NEVER), targets)
        others = torch.logaddexp(of_trained, of_frozen)
    else:
        others = Others.apply(hidden, weight, bias, targets)
    return F.softplus(others - (z if bias is None else z + bias[targets]))[:count]


def is_frozen_linear(head: nn.Module) -> bool:
    """But for a few rows. Any other head, even a subclass, may compute more than x @ W.T + bias."""
    if type(head) is TrainedTokens and len(head.token_ids) <= FEW_ROWS:
        head = head.base
    trains = any(param.requires_grad for param in head.parameters())
    return type(head) in (Linear, nn.Linear) and not trains


class Others(torch.autograd.Function):
    """A token's gradient needs nothing from later but a scalar factor, so forward forms it."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        tokens, words = BLOCKS.get(hidden.device.type, BLOCKS["cpu"])
        others = hidden.new_full((len(hidden), 1), -torch.inf)
        mean_row = torch.zeros_like(hidden)  # [targets, width]
        wholes = (hidden.to(weight.dtype), targets[:, None], others, mean_row)
        for x, target, so_far, mean in zip(*(one.split(tokens) for one in wholes), strict=True):
            for start in range(0, len(weight), words):
                rows = weight[start : start + words]
                biases = None if bias is None else bias[start : start + words]
                logits = add_bias(matmul(x, rows), biases)  # [tokens, words]

                # A target that lies in this block is taken out.
                column = (target - start).clamp(0, len(rows) - 1)
                found = logits.gather(1, column)
                logits.scatter_(1, column, found.masked_fill(column == target - start, NEVER))

                p = logits.softmax(dim=-1, dtype=torch.float32)
                # Any logit less its log p is the log of the block's sum. The largest is most exact.
                of_block = logits.amax(dim=-1, keepdim=True) - p.amax(dim=-1, keepdim=True).log()
                torch.logaddexp(so_far, of_block, out=so_far)
                if ctx.needs_input_grad[0]:
                    share = (of_block - so_far).exp()  # this block's, among the blocks so far
                    mean.lerp_(matmul(p.to(rows.dtype), rows.T).float(), share)
        ctx.save_for_backward(mean_row)
        return others[:, 0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad[:, None], None, None, None
