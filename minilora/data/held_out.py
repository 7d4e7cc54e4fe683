"""Which examples are held out. Rows with one prompt stay together, or memory would be rewarded."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter

from minilora.chat.encode import Record, stable_hash
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.system.terminal import chose

USUAL_SHARE = 0.05
MOST_BY_DEFAULT = 200
FEWEST_ROWS = 20  # A smaller file has none to spare.


def by_prompt(prompts: Iterable[int]) -> dict[int, list[int]]:
    """The indices of the groups that have each prompt. The first of a group stands for it."""
    indices = defaultdict(list)
    for index, prompt in enumerate(prompts):
        indices[prompt].append(index)
    return indices


def by_hash(firsts: list[Record], fraction: float | None, seed: int) -> set[int]:
    """A prompt's side follows from its own hash, so it stays there when rows are added."""
    count = len(firsts)
    held: set[int] = set()
    if fraction == 0 or (fraction is None and count < FEWEST_ROWS):
        return held
    uses = Counter(first.first_prompt for first in firsts)
    # Where many chats open alike, they are told apart by how they go on.
    prompts = (
        first.all_prompts if uses[first.first_prompt] > count / 4 else first.first_prompt
        for first in firsts
    )
    hashes = by_prompt(stable_hash(f"{seed} {prompt}".encode()) for prompt in prompts)

    most = count if fraction else MOST_BY_DEFAULT
    for value, alike in sorted(hashes.items())[:-1]:  # One prompt always stays to train on.
        if len(alike) > most:
            continue
        if held and (value / 2**64 > (fraction or USUAL_SHARE) or len(held) + len(alike) > most):
            break
        held.update(alike)
    return held


def by_shuffle(firsts: list[Record], fraction: float | None, seed: int) -> set[int]:
    """The split of format versions 1 and 2, which their runs keep."""
    count = len(firsts)
    if fraction is None:
        wanted = min(count // 20, MOST_BY_DEFAULT)
    else:
        wanted = max(round(fraction * count), fraction > 0)

    def shuffled(prompts: Iterable[int]) -> set[int]:
        candidates = list(by_prompt(prompts).values())
        random.Random(seed).shuffle(candidates)
        held: set[int] = set()
        for alike in candidates[1:]:
            if len(held) + len(alike) <= wanted:
                held.update(alike)
        smallest = min(candidates, key=len)
        if wanted and not held and len(smallest) <= min(MOST_BY_DEFAULT, count / 4):
            held.update(smallest)
        return held

    held = shuffled(first.first_prompt for first in firsts)
    if len(held) >= wanted / 2:
        return held
    return max(held, shuffled(first.all_prompts for first in firsts), key=len)


def hold_out(
    examples: Examples, fraction: float | None, seed: int, old_split: int | None
) -> tuple[Examples, Examples]:
    """The examples to train on, and the held-out ones."""
    choose = by_shuffle if old_split else by_hash
    held = choose([group[0] for group in examples.groups], fraction, seed)
    reason = f"by a {'shuffle' if old_split else 'hash'} of seed {seed} and the prompt"
    if not held and fraction != 0:
        reason = "too few different prompts to spare any"
    held_out = examples.subset(sorted(held))
    chose("held out", f"{len(held_out.records):,} examples", reason)
    return examples.subset(n for n in range(len(examples)) if n not in held), held_out


def without_held_out(examples: Examples, held_out: Examples) -> Examples:
    """`examples`, less those whose prompt is in --eval-data too.

    Where that is every prompt, as in many answers to one question, the very same rows go.
    """
    for key in (attrgetter("all_prompts"), lambda record: stable_hash(record.ids)):
        seen = {key(group[0]) for group in held_out.groups}
        rest = [index for index, group in enumerate(examples.groups) if key(group[0]) not in seen]
        if rest:
            repeats = len(examples) - len(rest)
            reason = f"all of --eval-data; {repeats:,} like them in --data are not trained on"
            chose("held out", f"{len(held_out.records):,} examples", reason)
            return examples.subset(rest)
    raise InputError(
        "--eval-data has no held-out split: it has all the rows of --data, so none is left to "
        "train on. Drop --eval-data, so that a share of --data is held out."
    )
