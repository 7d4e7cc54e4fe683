"""DPO (Rafailov et al., 2023): make the chosen answer likelier than the rejected one.

    reward = beta * (log p(answer | prompt) - log p_reference(answer | prompt))
    loss = -log sigmoid(reward of the chosen - reward of the rejected)

It is an ordinary objective, which gets nothing from the trainer that a plug-in would not.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.adapt import changing_weights
from ..core.batch import Batch, Example
from ..core.loss import token_losses
from ..models.decoder import evaluating
from .objective import HasModel, Objective


class DPO(Objective):
    """Each group is a pair: the chosen example, and then the rejected one."""

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self.at_start: dict[Tensor, Tensor] = {}

    def start(self, loaded: HasModel) -> None:
        """The reference is the model as it is now. Only what can change needs a copy."""
        changing = changing_weights(loaded.model).values()
        self.at_start = {tensor: tensor.detach().clone() for tensor in changing}

    def count(self, examples: list[Example]) -> int:
        return len(examples) // 2

    def loss(self, model: Any, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad(), evaluating(model), values_replaced(self.at_start):
            reference = log_likelihoods(model, batch)
        return pair_sums(log_likelihoods(model, batch), reference, self.beta)


def log_likelihoods(model: Any, batch: Batch) -> Tensor:
    """log p(answer | prompt) for each example: [examples]."""
    losses = token_losses(model, batch)  # [targets]
    return -torch.stack(list(map(torch.sum, losses.split(batch.counts))))


def pair_sums(policy: Tensor, reference: Tensor, beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    """The summed loss and figures, from log-likelihoods that alternate chosen and rejected."""
    rewards = beta * (policy - reference)  # [2 * pairs]
    margins = rewards[0::2] - rewards[1::2]  # [pairs], the chosen less the rejected
    figures = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
    return -F.logsigmoid(margins).sum(), figures


@contextmanager
def values_replaced(values: dict[Tensor, Tensor]) -> Iterator[None]:
    """Inside this block each tensor holds another value. Nothing is copied."""
    with ExitStack() as afterwards:
        for tensor, value in values.items():
            afterwards.callback(setattr, tensor, "data", tensor.data)
            tensor.data = value
        yield
