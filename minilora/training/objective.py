"""What is minimised. The default is supervised fine-tuning: the mean loss of the trained tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..core.batch import Batch, Example, Group
from ..core.loss import token_losses
from ..errors import InputError
from ..models.decoder import Decoder

# A step's record has these keys already, so an objective's own figures cannot take them.
TAKEN = ("step", "loss", "lr", "grad_norm", "tokens", "trained_tokens", "seconds", "skipped")

Row = dict[str, Any]  # one row of a data file, by its columns


class Sample(NamedTuple):
    """An answer of the model's own."""

    text: str
    ended: bool  # whether the model stopped by itself
    example: Example  # the prompt, and as its targets the very ids that were sampled


class HasModel(Protocol):
    """All that the trainer's own objectives use of what `start` is given."""

    model: Decoder

    def sample(self, prompts: Sequence[Any]) -> list[Sample]: ...


class Objective:
    """To train on something else, subclass this and override what differs."""

    def rows(self, row: Row) -> list[Row]:
        """The rows to make examples of. Those of one call stay together, in this order."""
        return [row]

    def reason_to_skip(self, examples: list[Example]) -> str | None:
        """Why the examples of one row are not to be trained, if that is so. It is reported."""
        return None

    def start(self, loaded: HasModel) -> None:
        """It is called once, with the model as the run began, before any loss is asked for."""

    def rollout(self, prompts: list[Any]) -> tuple[list[Group], dict[str, float]]:
        """Make a step's examples from the model as it stands, with any figures to log.

        If a subclass has this, the data's rows are only prompts, and it is called for each step.
        """
        raise NotImplementedError

    def count(self, examples: list[Example]) -> float:
        """What the summed loss of these examples is divided by."""
        return sum(sum(example.trained) for example in examples)

    def loss(self, model: Any, batch: Batch) -> Tensor | tuple[Tensor, dict[str, Any]]:
        """The sum over one pass, and optionally further sums that are to be logged as means."""
        return token_losses(model, batch).sum()


def pass_sums(objective: Objective, model: Any, batch: Batch) -> dict[str, Tensor]:
    """What the objective returns, checked. The loss stands first, under "loss"."""
    result = objective.loss(model, batch)
    loss, figures = result if isinstance(result, tuple) else (result, {})
    where = f"{type(objective).__name__}.loss"
    sums = {"loss": loss}
    check_figures(figures, where)
    for name, value in figures.items():
        sums[name] = torch.as_tensor(value, device=batch.ids.device).detach()
    for name, value in sums.items():
        if not isinstance(value, Tensor) or value.ndim != 0:
            raise InputError(f"{where} must give {name} as a tensor of one value. Add .sum().")
    return {name: value.float() for name, value in sums.items()}


def check_figures(figures: dict[str, Any], where: str) -> None:
    for name in figures:
        if name in TAKEN or name.startswith("eval_"):
            raise InputError(f"{where} logs {name!r}, which a run logs itself. Rename it.")
