"""The examples of a data set, and all that is asked of them besides their tokens."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import NamedTuple

from minilora.chat.conversation import Shared
from minilora.chat.encode import Record, stable_hash
from minilora.chat.format import Format
from minilora.chat.tokenizer import readable
from minilora.core.batch import Example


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
