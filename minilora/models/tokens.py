"""Training the embedding and head rows of a few tokens, while those of the others stay frozen."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.device import on_device
from ..core.lora import LoRALinear, dense_weight
from ..errors import InputError
from .decoder import Decoder, unwrapped


class TrainedTokens(nn.Module):
    """A frozen embedding or head in which the rows of a few tokens are replaced by trained ones."""

    def __init__(self, base: nn.Module, sorted_ids: list[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base = base
        self.token_ids = sorted_ids
        self.rows = rows  # [token_ids, width]

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        ids = on_device(self.token_ids, x.device)
        if x.is_floating_point():  # As a head, it maps [tokens, width] to [tokens, vocab].
            logits = F.linear(x, self.rows.to(x.dtype))  # [tokens, token_ids]
            bias = getattr(self.base, "bias", None)
            if bias is not None:
                logits = logits + bias[ids].to(x.dtype)
            return y.index_copy_(1, ids, logits)
        # As an embedding, it maps [tokens] to [tokens, width].
        index = torch.searchsorted(ids, x).clamp(max=len(ids) - 1)
        is_trained = ids[index] == x
        return torch.where(is_trained[:, None], F.embedding(index, self.rows).to(y.dtype), y)

    def dense(self) -> Tensor:
        ids = on_device(self.token_ids, self.rows.device)
        return dense_weight(self.base).index_copy(0, ids, self.rows.float())


def train_tokens(model: Decoder, ids: Sequence[int], master: torch.dtype) -> None:
    """Train the embedding and head rows of these tokens too, starting from what they are now."""
    if not ids:
        return
    for path in (model.EMBEDDING, "lm_head"):
        module = model.get_submodule(path)
        table = unwrapped(module)
        if table.weight.requires_grad:
            continue
        if isinstance(module, LoRALinear):
            raise InputError("This adapter has LoRA on the head. Merge it before adding tokens.")
        if path == "lm_head" and model.tied and isinstance(model.embedding, TrainedTokens):
            shared = model.embedding
            model.lm_head = TrainedTokens(table, shared.token_ids, shared.rows)
            continue
        row_of = {token: table.weight[token] for token in ids}
        if isinstance(module, TrainedTokens):
            row_of |= dict(zip(module.token_ids, module.rows, strict=True))
        sorted_ids = sorted(row_of)
        rows = [row_of[token].detach().to(table.weight.device, master) for token in sorted_ids]
        model.set_submodule(path, TrainedTokens(table, sorted_ids, nn.Parameter(torch.stack(rows))))


def untrained_tokens(model: Decoder, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose head row is near zero, or nearly another token's.

    A base model has such rows for the chat tokens that it never saw. LoRA leaves them frozen, so
    it could never learn to say one, and its answers would never end.
    """
    weight = unwrapped(model.lm_head).weight
    if not ids or weight.requires_grad:
        return []
    rows = weight[list(ids)].float()  # [ids, width]
    norms = []
    distances = []
    for chunk in weight.split(4096):  # A whole fp32 copy of the head could be too large.
        norms.append(chunk.float().norm(dim=1))
        distances.append(torch.cdist(rows, chunk.float()))  # [ids, chunk]
    # The nearest row to each is itself, so we take the second.
    to_nearest = torch.cat(distances, dim=1).topk(2, largest=False).values[:, 1]
    threshold = 0.1 * torch.cat(norms).median()
    untrained = torch.minimum(rows.norm(dim=1), to_nearest) < threshold
    return [token for token, found in zip(ids, untrained.tolist(), strict=True) if found]


# Adam moves each value by about the rate in a step, however large the value is. A new row has to
# go about as far as a row is long, so its rate follows the size of the values in its table.
SIZE_THAT_LR_SUITS = 0.005
LARGEST_STEP = 0.05  # as a share of that size


def row_rates(model: Decoder, lr: float) -> dict[nn.Parameter, float]:
    """The peak rate for the trained rows of the embedding, and for those of the head."""
    rates = {}
    for table in (model.embedding, model.lm_head):
        if isinstance(table, TrainedTokens):
            size = table.base.get_parameter("weight")[:4096].float().square().mean().sqrt().item()
            rates[table.rows] = max(lr, size * min(lr / SIZE_THAT_LR_SUITS, LARGEST_STEP))
    return rates
