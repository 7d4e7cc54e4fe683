"""The objective's means over a set of examples. They do not depend on how the set is batched."""

from collections import defaultdict

import torch
from torch import Tensor
from tqdm import tqdm

from minilora.core.batch import make_batch
from minilora.data.examples import Examples
from minilora.models.decoder import Decoder, evaluating
from minilora.training.distributed import World
from minilora.training.objective import Objective, pass_sums

GROUPS_AT_ONCE = 256  # These are sorted into passes together, so that many share their prefixes.


@torch.no_grad()
def evaluate_means(
    model: Decoder, objective: Objective, examples: Examples, micro_tokens: int, world: World
) -> dict[str, float]:
    """The mean "loss", and any further figures of the objective."""
    totals: dict[str, float] = defaultdict(float)
    count = 0.0
    starts = range(0, examples.group_count, GROUPS_AT_ONCE)
    hidden = None if world.first else True  # With None, tqdm shows its bar only in a terminal.
    for start in tqdm(starts, "evaluating", delay=5, leave=False, disable=hidden):
        end = min(start + GROUPS_AT_ONCE, examples.group_count)
        groups = [examples.group(index) for index in range(start, end)]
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
