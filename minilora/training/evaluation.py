"""Losses over a set of examples. They do not depend on how the set is batched."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm import tqdm

from minilora.core.batch import make_batch
from minilora.core.loss import map_logits, plain_losses
from minilora.data.examples import Examples, Group
from minilora.models.decoder import Decoder, evaluating
from minilora.training.distributed import World
from minilora.training.objective import Objective, pass_sums
from minilora.training.passes import split_into_passes

GROUPS_AT_ONCE = 256  # These are sorted into passes together, so that many share their prefixes.


@torch.no_grad()
def evaluate_means(
    model: Decoder, objective: Objective, examples: Examples, micro_tokens: int, world: World
) -> dict[str, float]:
    """The mean "loss", and any further figures of the objective."""
    totals: dict[str, float] = defaultdict(float)
    count = 0.0
    for groups in some_at_a_time(examples, shows_bar=world.first):
        count += objective.count([example for group in groups for example in group])
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))
        with evaluating(model):
            for pass_examples, weight in world.passes(groups, micro_tokens):
                batch = make_batch(pass_examples, model.device)
                for name, value in pass_sums(objective, model, batch).items():
                    sums[name] += value * weight
        for name, total in world.sum_figures(sums).items():
            totals[name] += total
    return {name: total / count for name, total in totals.items()}


@torch.no_grad()
def example_sums(model: Decoder, examples: Examples, micro_tokens: int) -> tuple[Tensor, Tensor]:
    """Each example's summed loss, and how many of its targets were the likeliest token."""

    def loss_and_hit(logits: Tensor, targets: Tensor) -> Tensor:
        hits = logits.argmax(dim=-1) == targets
        return torch.stack([plain_losses(logits, targets), hits.float()], dim=1)  # [chunk, 2]

    sums = []
    for groups in some_at_a_time(examples, shows_bar=True):
        found = {}  # Passes take the examples in another order, so each is known by its identity.
        for one_pass in split_into_passes(groups, micro_tokens):
            pass_examples = [example for group in one_pass for example in group]
            batch = make_batch(pass_examples, model.device)
            with evaluating(model):
                values = map_logits(loss_and_hit, [model], batch).cpu().double()  # [targets, 2]
            for example, own in zip(pass_examples, values.split(batch.counts), strict=True):
                found[id(example)] = own.sum(dim=0).tolist()
        sums += [found[id(example)] for group in groups for example in group]
    losses, hits = torch.tensor(sums, dtype=torch.float64).unbind(dim=1)  # each [examples]
    return losses, hits


def some_at_a_time(examples: Examples, shows_bar: bool) -> Iterator[list[Group]]:
    starts = range(0, examples.group_count, GROUPS_AT_ONCE)
    hidden = None if shows_bar else True  # With None, tqdm shows its bar only in a terminal.
    for start in tqdm(starts, "evaluating", delay=5, leave=False, disable=hidden):
        end = min(start + GROUPS_AT_ONCE, examples.group_count)
        yield [examples.group(index) for index in range(start, end)]
