"""Which examples are held out."""

import random
from collections import defaultdict
from collections.abc import Sequence

from minilora.data.examples import Examples
from minilora.system.messages import chose

MOST_BY_DEFAULT = 200


def hold_out(examples: Examples, fraction: float | None, seed: int) -> tuple[Examples, Examples]:
    """Groups with the same prompt stay on one side, or the held-out loss would reward memory."""
    count = examples.group_count
    if fraction is None:
        wanted = min(count // 20, MOST_BY_DEFAULT)
    else:
        wanted = max(round(fraction * count), int(fraction > 0))
    held = draw(examples, examples.prompt_digests, wanted, seed)
    if len(held) < wanted / 2 and examples.last_prompt_digests != examples.prompt_digests:
        # Most chats open with the same exchange, so they are told apart by how they go on.
        held = max(held, draw(examples, examples.last_prompt_digests, wanted, seed), key=len)
    if not held:
        return examples, Examples()
    rest = [group for group in range(count) if group not in held]
    return examples.subset(rest), examples.subset(sorted(held))


def draw(examples: Examples, prompts: Sequence[int], wanted: int, seed: int) -> set[int]:
    """About `wanted` groups: all those of some prompts."""
    count = examples.group_count
    by_prompt = defaultdict(list)
    for group in range(count):
        first = examples.group_bounds[group]
        by_prompt[prompts[first]].append(group)
    candidates = list(by_prompt.values())
    random.Random(seed).shuffle(candidates)

    held: set[int] = set()
    for groups in candidates[1:]:  # One prompt always stays to train on.
        if len(held) + len(groups) <= wanted:
            held.update(groups)
    smallest = min(candidates, key=len)
    if wanted and not held and len(smallest) <= min(MOST_BY_DEFAULT, count / 4):
        held.update(smallest)
    return held


def choose_held_out(
    examples: Examples, eval_data: Examples | None, fraction: float | None, seed: int
) -> tuple[Examples, Examples]:
    """The examples to train on, and the held-out ones."""
    if eval_data is not None:
        held = eval_data
        reason = "all of --eval-data"
    else:
        examples, held = hold_out(examples, fraction, seed)
        reason = "a seeded 5%, at most 200" if fraction is None else "--eval-fraction"
        if not len(held) and fraction != 0:
            reason = "too few different prompts to spare any"
    leaked = count_leaked(held, examples)
    chose("held out", f"{len(held):,} examples, {leaked:,} also in training", reason)
    return examples, held


def count_leaked(held_out: Examples, training: Examples) -> int:
    trained_on = set(training.digests)
    return sum(digest in trained_on for digest in held_out.digests)
