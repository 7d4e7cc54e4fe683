"""Many examples in a few flat arrays: five bytes a token, where lists would take forty."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from minilora.core.batch import Example
from minilora.data.conversation import Shared
from minilora.data.questions import RowText

# Examples that stay together in every step and pass, such as DPO's two answers. Most are one alone.
Group = list[Example]

# What an example can be known by: its tokens, its first prompt and all of its prompts as the user
# wrote them, and its first and last prompt as the model reads them.
KEYS = 5
TOKENS, FIRST_WRITTEN, ALL_WRITTEN, FIRST_RENDERED, LAST_RENDERED = range(KEYS)


def digest(content: array | bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


class RowCounts(NamedTuple):
    read: int = 0
    skipped: int = 0
    cut: int = 0
    too_long: int = 0  # These are among the skipped ones.


class Examples:
    def __init__(self) -> None:
        self.ids = array("i")
        self.trained = bytearray()
        self.bounds = array("q", [0])  # Example n has the tokens from bounds[n] to bounds[n + 1].
        self.group_bounds = array("q", [0])  # These divide the examples in the same way.
        self.prompt_lengths = array("i")  # the tokens before the first answer; 0 for plain text
        # These find repeats without comparing tokens.
        self.key_digests = array("Q")  # KEYS of them for each example
        self.row_digests = array("Q")  # These are of the cells, so no model or format changes them.
        self.texts: list[RowText] = []  # It stays empty unless the text is to be kept.
        self.counts = RowCounts()  # of the files that these come from
        self.shared: Shared | None = None  # It is None if there was no chat among the rows.

    def append(
        self,
        example: Example,
        prompt_length: int = 0,
        starts_group: bool = True,
        written: Sequence[int] = (),
        rendered: Sequence[int] = (),
        row_digest: int = 0,
    ) -> None:
        """`written` and `rendered` are hashes of its row's prompts. With none, its tokens serve."""
        ids = array("i", example.ids)
        self.ids += ids
        self.trained += bytes(example.trained)
        self.bounds.append(len(self.ids))
        if not starts_group:
            self.group_bounds.pop()
        self.group_bounds.append(len(self))
        self.prompt_lengths.append(prompt_length)
        self.key_digests.append(digest(ids))
        for hashes in (written, rendered):
            hashes = hashes or [digest(ids[:prompt_length] or ids)]
            self.key_digests.extend([hashes[0] % 2**64, hashes[-1] % 2**64])
        self.row_digests.append(row_digest % 2**64)

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: int) -> Example:
        tokens = slice(self.bounds[index], self.bounds[index + 1])
        return Example(self.ids[tokens].tolist(), list(map(bool, self.trained[tokens])))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def lengths(self) -> list[int]:
        return [end - start for start, end in pairwise(self.bounds)]

    @property
    def group_count(self) -> int:
        return len(self.group_bounds) - 1

    def members(self, group: int) -> range:
        return range(self.group_bounds[group], self.group_bounds[group + 1])

    def group(self, group: int) -> Group:
        return [self[index] for index in self.members(group)]

    def group_lengths(self) -> list[int]:
        return [self.bounds[end] - self.bounds[start] for start, end in pairwise(self.group_bounds)]

    @property
    def digests(self) -> array:
        return self.key_digests[TOKENS::KEYS]

    def keys(self, which: int) -> list[int]:
        """For each group, that of its first example."""
        return [self.key_digests[KEYS * first + which] for first in self.group_bounds[:-1]]

    def subset(self, groups: Iterable[int]) -> "Examples":
        chosen = Examples()
        chosen.counts = self.counts
        # Neighbours are copied together, as a training set is all but a few of the groups.
        # Along a run of neighbours, a group's number less its place in `groups` stays the same.
        for _, run in groupby(enumerate(groups), key=lambda pair: pair[1] - pair[0]):
            neighbours = [group for _, group in run]
            chosen.extend(self, neighbours[0], neighbours[-1] + 1)
        return chosen

    def extend(self, other: "Examples", first_group: int, end_group: int) -> None:
        """Append `other`'s groups up to, but not with, `end_group`. Their bounds move with them."""
        first = other.group_bounds[first_group]
        end = other.group_bounds[end_group]
        group_ends = other.group_bounds[first_group + 1 : end_group + 1]
        example_shift = len(self) - first
        self.group_bounds.extend(bound + example_shift for bound in group_ends)

        token_shift = len(self.ids) - other.bounds[first]
        self.bounds.extend(bound + token_shift for bound in other.bounds[first + 1 : end + 1])
        tokens = slice(other.bounds[first], other.bounds[end])
        self.ids += other.ids[tokens]
        self.trained += other.trained[tokens]

        self.prompt_lengths += other.prompt_lengths[first:end]
        self.key_digests += other.key_digests[KEYS * first : KEYS * end]
        self.row_digests += other.row_digests[first:end]
        self.texts += other.texts[first:end]

    def fingerprint(self) -> str:
        return hashlib.sha256(bytes(self.digests) + self.trained).hexdigest()

    def row_fingerprint(self) -> str:
        return hashlib.sha256(array("Q", sorted(self.row_digests))).hexdigest()
