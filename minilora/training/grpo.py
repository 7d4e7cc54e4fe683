"""GRPO (Shao et al., 2024): answer a prompt several times, and make the better answers likelier.

    advantage = (reward - mean of its group) / (deviation of its group + 1e-4)
    loss = -advantage * log p(token), as a mean over all the answer tokens of a step

Each batch of samples gets one update, so the model that learns is the one that sampled. That
leaves nothing to clip. Like DPO, it gets nothing from the trainer that a plug-in would not.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.batch import Batch, Example
from ..core.loss import map_logits, plain_losses, token_losses
from .objective import HasModel, Objective


class Judged(NamedTuple):
    """An Example that takes its advantage along into whichever pass gets it."""

    ids: list[int]
    trained: list[bool]
    advantage: float


class GRPO(Objective):
    def __init__(
        self, rewards: Callable[..., list[float]], samples: int, temperature: float
    ) -> None:
        self.rewards = rewards  # It takes prompts and their answers, and gives a number for each.
        self.samples = samples  # of each prompt. They are its group.
        self.temperature = temperature

    def start(self, loaded: HasModel) -> None:
        self.loaded = loaded

    def rollout(self, prompts: list[Any]) -> tuple[list[Any], dict[str, float]]:
        self.loaded.model.eval()  # Sampling has no dropout, so learning must have none either.
        asked = [prompt for prompt in prompts for _ in range(self.samples)]
        answers = self.loaded.sample(asked)
        self.answer_tokens = sum(sum(answer.example.trained) for answer in answers)

        rewards = torch.tensor(self.rewards(asked, answers), dtype=torch.float64)
        rewards = rewards.view(-1, self.samples)  # [prompts, samples]
        deviation, mean = torch.std_mean(rewards, dim=1, keepdim=True)  # each [prompts, 1]
        advantages = (rewards - mean) / (deviation + 1e-4)

        judged = []
        for answer, advantage in zip(answers, advantages.flatten().tolist(), strict=True):
            if advantage:  # In a tied group all are 0. Their gradient is too, so they need no pass.
                judged.append([Judged(*answer.example, advantage)])
        return judged, {
            "reward": rewards.mean().item(),
            "answer_tokens": self.answer_tokens / len(answers),
            "tied_groups": deviation.eq(0).sum().item() / len(prompts),
        }

    def count(self, examples: list[Example]) -> int:
        """The answers that need no pass count too, so that leaving them out changes nothing."""
        return self.answer_tokens

    def loss(self, model: Any, batch: Batch) -> Any:
        def at_temperature(logits: Tensor, targets: Tensor) -> Tensor:
            """-log p, for the very distribution that the tokens were drawn from."""
            return plain_losses(logits / self.temperature, targets)

        if self.temperature == 1:
            losses = token_losses(model, batch)  # [targets]. It is the same, and faster.
        else:
            losses = map_logits(at_temperature, [model], batch)
        answers: Any = zip(losses.split(batch.counts), batch.examples, strict=True)
        return sum(own.sum() * example.advantage for own, example in answers)
