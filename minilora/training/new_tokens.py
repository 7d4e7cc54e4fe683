"""New tokens start from nothing, while all else starts from a trained model. They must catch up."""

from collections.abc import Collection
from itertools import compress, islice

import torch
from torch import nn

from minilora.core.batch import make_batch
from minilora.core.loss import token_losses
from minilora.data.examples import Examples
from minilora.models.decoder import Decoder, evaluating
from minilora.models.tokens import TrainedTokens
from minilora.system.messages import note

# Adam moves each value by about the rate in a step, however large the value is. A new row has to
# go about as far as a row is long, so its rate follows the size of the values in its table.
SIZE_THAT_LR_SUITS = 0.005
LARGEST_STEP = 0.05  # as a share of that size
EXAMPLES_TRIED = 16
LOSS_GAP = 1.0  # A token with this much more loss than the others is 2.7 times less likely.


def row_rates(model: Decoder, lr: float) -> dict[nn.Parameter, float]:
    """The peak rate for the trained rows of the embedding, and for those of the head."""
    rates = {}
    for table in (model.embedding, model.lm_head):
        if isinstance(table, TrainedTokens):
            size = table.base.get_parameter("weight")[:4096].float().square().mean().sqrt().item()
            rates[table.rows] = max(lr, size * min(lr / SIZE_THAT_LR_SUITS, LARGEST_STEP))
    return rates


@torch.no_grad()
def warn_if_unlearnt(model: Decoder, examples: Examples, new_ids: Collection[int]) -> None:
    """The mean loss hides a few tokens that were not learnt, though no answer is right without."""
    if not new_ids:
        return
    new = set(new_ids)
    having = (e for e in examples if not new.isdisjoint(compress(e.ids, e.trained)))
    of_new: list[float] = []
    of_others: list[float] = []
    with evaluating(model):
        for example in islice(having, EXAMPLES_TRIED):
            losses = token_losses(model, make_batch([example], model.device)).tolist()
            for token, loss in zip(compress(example.ids, example.trained), losses, strict=True):
                (of_new if token in new else of_others).append(loss)
    if not of_new:
        return
    new_loss = sum(of_new) / len(of_new)
    other_loss = sum(of_others) / max(1, len(of_others))
    if new_loss > other_loss + LOSS_GAP:
        note(
            f"Warning: the new tokens have not been learnt yet. Their loss is {new_loss:.2f}, and "
            f"that of the others {other_loss:.2f}. Train for more --epochs, or raise --lr."
        )
