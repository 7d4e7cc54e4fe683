"""Which examples are held out. Rows with one prompt stay together, or memory would be rewarded."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable

from minilora.data.examples import (
    ALL_WRITTEN,
    FIRST_RENDERED,
    FIRST_WRITTEN,
    LAST_RENDERED,
    TOKENS,
    Examples,
    digest,
)
from minilora.errors import InputError
from minilora.system.messages import chose

USUAL_SHARE = 0.05
MOST_BY_DEFAULT = 200
FEWEST_ROWS = 20  # A smaller file has none to spare.


def by_prompt(prompts: Iterable[int]) -> dict[int, list[int]]:
    groups = defaultdict(list)
    for group, prompt in enumerate(prompts):
        groups[prompt].append(group)
    return groups


def by_hash(examples: Examples, fraction: float | None, seed: int) -> set[int]:
    """A prompt's side follows from its own hash, so it stays there when rows are added."""
    count = examples.group_count
    if fraction == 0 or (fraction is None and count < FEWEST_ROWS):
        return set()
    openings = examples.keys(FIRST_WRITTEN)
    uses = Counter(openings)
    # Where many chats open alike, they are told apart by how they go on.
    pairs = zip(openings, examples.keys(ALL_WRITTEN), strict=True)
    prompts = [whole if uses[opening] > count / 4 else opening for opening, whole in pairs]
    hashes = by_prompt(digest(f"{seed} {prompt}".encode()) for prompt in prompts)

    most = count if fraction else MOST_BY_DEFAULT
    held: set[int] = set()
    for value, groups in sorted(hashes.items())[:-1]:  # One prompt always stays to train on.
        if len(groups) > most:
            continue
        if held and (value / 2**64 > (fraction or USUAL_SHARE) or len(held) + len(groups) > most):
            break
        held.update(groups)
    return held


def by_shuffle(examples: Examples, fraction: float | None, seed: int, version: int) -> set[int]:
    """The split of format versions 1 and 2, which their runs keep."""
    count = examples.group_count
    if fraction is None:
        wanted = min(count // 20, MOST_BY_DEFAULT)
    else:
        wanted = max(round(fraction * count), int(fraction > 0))

    def draw(prompts: Iterable[int]) -> set[int]:
        candidates = list(by_prompt(prompts).values())
        random.Random(seed).shuffle(candidates)
        held: set[int] = set()
        for groups in candidates[1:]:
            if len(held) + len(groups) <= wanted:
                held.update(groups)
        smallest = min(candidates, key=len)
        if wanted and not held and len(smallest) <= min(MOST_BY_DEFAULT, count / 4):
            held.update(smallest)
        return held

    if version == 1:
        starts = zip(examples, examples.prompt_lengths, strict=True)
        return draw(hash(tuple(example.ids[: length or None])) for example, length in starts)
    held = draw(examples.keys(FIRST_RENDERED))
    if len(held) < wanted / 2:
        held = max(held, draw(examples.keys(LAST_RENDERED)), key=len)
    return held


def hold_out(
    examples: Examples, fraction: float | None, seed: int, old_split: int | None
) -> tuple[Examples, Examples]:
    """The examples to train on, and the held-out ones."""
    if old_split:
        held = by_shuffle(examples, fraction, seed, old_split)
        reason = f"shuffled, as format version {old_split} did"
    else:
        held = by_hash(examples, fraction, seed)
        share = "--eval-fraction" if fraction is not None else "about 5%, at most 200"
        reason = f"{share}, by a hash of seed {seed} and the prompt"
    if not held:
        reason = "--eval-fraction" if fraction == 0 else "too few different prompts to spare any"
    held_out = examples.subset(sorted(held))
    chose("held out", f"{len(held_out):,} examples", reason)
    rest = [group for group in range(examples.group_count) if group not in held]
    return examples.subset(rest), held_out


def without_held_out(examples: Examples, held_out: Examples) -> Examples:
    """`examples`, less those whose prompt is in --eval-data too.

    Where that is every prompt, as in many answers to one question, the very same rows go.
    """
    for which in (ALL_WRITTEN, TOKENS):
        seen = set(held_out.keys(which))
        rest = [group for group, key in enumerate(examples.keys(which)) if key not in seen]
        if rest:
            repeats = examples.group_count - len(rest)
            reason = f"all of --eval-data; {repeats:,} like them in --data are not trained on"
            chose("held out", f"{len(held_out):,} examples", reason)
            return examples.subset(rest)
    raise InputError(
        "--eval-data has no held-out split: it has all the rows of --data, so none is left to "
        "train on. Drop --eval-data, so that a share of --data is held out."
    )
