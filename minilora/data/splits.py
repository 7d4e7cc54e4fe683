"""Which of a folder's or a repository's files are data, and which split each belongs to."""

import re
from enum import Enum, auto
from pathlib import PurePosixPath

from minilora.data.row import listed
from minilora.errors import InputError
from minilora.system.messages import note

KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".md", ".markdown", ".parquet")
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|contributing|sources|authors)\b"
    r"|(dataset_infos?|dataset_dict|state|metadata|requirements)\.(json|txt)",
    re.IGNORECASE,
)
TRAIN = "train|training"
HELD_OUT = "test|testing|dev|val|valid|validation|eval|evaluation|heldout"


class Want(Enum):
    TRAINING = auto()
    HELD_OUT = auto()  # for --eval-data, which must never be the training rows
    TO_SCORE = auto()  # for `evaluate`: the held-out split, or all there is

    @property
    def split(self) -> str:
        return "training" if self is Want.TRAINING else "held-out"

    @property
    def words(self) -> str:
        return TRAIN if self is Want.TRAINING else HELD_OUT

    @property
    def other_words(self) -> str:
        return HELD_OUT if self is Want.TRAINING else TRAIN


def kind_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def is_named_for(name: str, words: str) -> bool:
    return bool(re.search(rf"(^|[^a-z])({words})(set|data)?($|[^a-z])", name.lower()))


def is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__")) for part in PurePosixPath(name).parts)


def may_be_data(name: str) -> bool:
    return not NOT_DATA.match(PurePosixPath(name).name) and not is_hidden(name)


def pick(names: list[str], want: Want) -> list[str]:
    """The training or the held-out files, among the relative paths of a folder or repository."""
    data = [name for name in sorted(names) if may_be_data(name) and kind_of(name) in KINDS]
    # Beside tables, Markdown is documentation.
    if any(kind_of(name) not in (".txt", ".md", ".markdown") for name in data):
        data = [name for name in data if kind_of(name) not in (".md", ".markdown")]
    data = [name for name in data if not is_named_for(name, want.other_words)]
    return [name for name in data if is_named_for(name, want.words)] or data


def announce(chosen: list[str], names: list[str], source: str, want: Want) -> None:
    """Name the files that are read, and those that are not."""
    left = [name for name in sorted(set(names) - set(chosen)) if not is_hidden(name)]
    if not chosen:
        raise InputError(
            f"{source} has no {want.split} file of a known kind ({', '.join(KINDS)}). It holds "
            f"{listed(left)}. Name the file itself, or convert it."
        )
    known = [name for name in left if kind_of(name) in KINDS]
    note(f"From {source}: {', '.join(chosen)}" + (f" (not {', '.join(known)})" if known else ""))
    unknown = [name for name in left if kind_of(name) not in KINDS and may_be_data(name)]
    if unknown:
        note(
            f"Warning: {listed(unknown)} in {source} are of no known kind, and are not read. "
            "If they are data, convert them to JSONL or CSV."
        )
