"""The examples of a data set, what is asked of them, and which of them are held out."""

import hashlib
import random
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from operator import attrgetter
from typing import NamedTuple

from minilora.chat.conversation import Shared
from minilora.chat.encode import Record, stable_hash
from minilora.chat.format import Format
from minilora.chat.tokenizer import readable
from minilora.core.batch import Example
from minilora.errors import InputError
from minilora.system.disk import Json
from minilora.system.terminal import chose

# What is held out by default.
USUAL_SHARE = 0.05
MOST_BY_DEFAULT = 200
FEWEST_ROWS = 20  # A smaller file has none to spare.


class RowCounts(NamedTuple):
    read: int
    skipped: int
    cut: int
    too_long: int  # These are among the skipped ones.


class Question(NamedTuple):
    """An example as a prompt, and the answer that is wanted for it."""

    place: str  # its file and its row
    prompt: str  # as the user wrote it
    prompt_ids: Sequence[int]  # as the model reads it. Plain text has none.
    reference: str
    row: Json | None = None  # all its cells, where the model's answers are to be rewarded


@dataclass(repr=False)
class Examples(Sequence[list[Example]]):
    """Groups of examples that stay together in every step, such as a pair. Most are one alone."""

    groups: list[Sequence[Record]]
    counts: RowCounts  # of the files that these come from
    shared: Shared | None  # It is None if there was no chat among the rows.

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> list[Example]:  # type: ignore[override]
        return [record.example for record in self.groups[index]]

    @property
    def records(self) -> list[Record]:
        return list(chain.from_iterable(self.groups))

    def subset(self, indices: Iterable[int]) -> "Examples":
        return replace(self, groups=[self.groups[index] for index in indices])

    def lengths(self) -> list[int]:
        return [len(record.ids) for record in self.records]

    def trained_tokens(self) -> int:
        return sum(record.trained.count(1) for record in self.records)

    def used_ids(self) -> set[int]:
        return {token for record in self.records for token in record.ids}

    def trained_ids(self) -> set[int]:
        return {token for record in self.records for token in compress(record.ids, record.trained)}

    def token_hashes(self) -> array:
        return array("Q", (stable_hash(record.ids) for record in self.records))

    def row_hashes(self) -> list[int]:
        return [record.row_hash for record in self.records]

    def fingerprint(self) -> str:
        """Of the tokens, in their order. Runs store it, so the method must never change."""
        trained = b"".join(record.trained for record in self.records)
        return hashlib.sha256(bytes(self.token_hashes()) + trained).hexdigest()

    def row_fingerprint(self) -> str:
        """Of the rows' cells, in any order. Runs store this too."""
        return hashlib.sha256(array("Q", sorted(self.row_hashes()))).hexdigest()

    def count_among(self, others: "Examples") -> int:
        """How many of these examples are in `others`: with the same cells, or the same tokens."""
        known = {*others.row_hashes(), *others.token_hashes()}
        pairs = zip(self.row_hashes(), self.token_hashes(), strict=True)
        return sum(not known.isdisjoint(pair) for pair in pairs)


def question_of(record: Record, form: Format, max_length: int) -> Question:
    """A chat asks for its last answer, or in a cut example for the last one that began."""
    if record.question:
        return record.question
    tokenizer = form.tokenizer
    if not record.text:
        whole = tokenizer.decode(record.ids).removeprefix(tokenizer.bos)
        return Question(record.place, "", [], form.without_end(whole))
    pieces, asked = record.text
    for number in reversed(range(len(asked))):
        *before, answer = pieces[: 2 * number + 2]
        prompt_ids = array("i", tokenizer.encode("".join(before)))
        if len(prompt_ids) < max_length:
            break
    reference = readable(form.without_end(answer))
    return Question(record.place, readable(asked[number]), prompt_ids, reference)


# Rows with one prompt are held out together, or memory would be rewarded.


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
    reason = f"drawn by seed {seed} and the prompt"
    if not held:
        reason = "too few different prompts to spare any, or --eval-fraction 0"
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
