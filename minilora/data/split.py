"""Which examples are held out."""

import random
from collections import defaultdict

from minilora.config import Config
from minilora.data.examples import Examples
from minilora.messages import chose


def hold_out(examples: Examples, fraction: float | None, seed: int) -> tuple[Examples, Examples]:
    """Examples with the same prompt stay on one side, or held-out loss would reward memory."""
    wanted = min(len(examples) // 20, 200)
    if fraction is not None:
        wanted = max(round(fraction * len(examples)), int(fraction > 0))
    groups = defaultdict(list)
    for index, prompt in enumerate(examples.prompts):
        groups[prompt].append(index)
    order = list(groups.values())
    held: set[int] = set()
    random.Random(seed).shuffle(order)
    for group in order[1:]:  # one always stays to train on
        if len(held) + len(group) <= wanted:
            held.update(group)
    smallest = min(order, key=len)
    if wanted and not held and len(smallest) <= min(200, len(examples) / 4):
        held.update(smallest)
    if not held:
        return examples, Examples()
    rest = [index for index in range(len(examples)) if index not in held]
    return examples.subset(rest), examples.subset(sorted(held))


def split(config: Config, examples: Examples, held: Examples | None) -> tuple[Examples, Examples]:
    """Training and held-out examples. `held` is what --eval-data gave."""
    reason = "all of --eval-data"
    if held is None:
        examples, held = hold_out(examples, config.eval_fraction, config.seed)
        reason = "a seeded 5%, at most 200" if config.eval_fraction is None else "--eval-fraction"
        if not len(held) and config.eval_fraction != 0:
            reason = "too few different prompts to spare any"
    seen = set(examples.wholes)
    leaked = sum(whole in seen for whole in held.wholes)
    chose("held out", f"{len(held):,} examples, {leaked:,} also in training", reason)
    return examples, held
