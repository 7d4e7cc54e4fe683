"""From the files of --data to open sources of rows, each with its shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from minilora.core.batch import Example
from minilora.data import dialects
from minilora.data.advice import KeepsFormat, could_matter, unknown_shape, would_be_lost
from minilora.data.conversation import Conversation, Escape, Events
from minilora.data.dialects import Shape, detect
from minilora.data.files import SAMPLE, FindResults, find_files
from minilora.data.row import Row, column, listed
from minilora.data.rows import FileRules, make_row, read_rows
from minilora.data.shapes import read_row, start_of_text, with_lists, without_answer
from minilora.data.splits import Want
from minilora.data.templates import RowTemplate, Templates
from minilora.errors import InputError
from minilora.system.disk import Json
from minilora.system.messages import chose, note


class Grouping(NamedTuple):
    """An objective's say in how rows are read."""

    rows: Callable[[Json], list[Json]] | None = None  # its own rows for each row of a file
    reason_to_skip: Callable[[list[Example]], str | None] | None = None


@dataclass(frozen=True)
class Reading:
    """How rows are to be read."""

    templates: Templates
    answers: bool = True  # Rows to generate from need none.
    grouping: Grouping = Grouping()
    encoding: str | None = None
    keeps_format: KeepsFormat = list
    ignored: tuple[str, ...] = ()  # columns
    checks_unused: bool = True  # Templates, or an objective of the user's, choose their columns.

    def detect(self, columns: Json) -> Shape | None:
        return detect(columns, self.templates, self.answers)

    def fits(self, names: Iterable[str]) -> int:
        columns = dict.fromkeys(names)
        if self.grouping.rows and dialects.sides_of(columns):
            return len(dialects.SIDES)
        shape = self.detect(columns)
        return len(set(shape.columns)) if shape else 0

    def read(self, row: Row, shape: Shape, escape: Escape, events: Events) -> Conversation | str:
        found = read_row(row, shape, escape, events)
        unused = unused_columns(row, shape) if self.checks_unused else []
        lost = [name for name in unused if could_matter(name, row, found)]
        if lost:
            raise would_be_lost(lost, row, shape, self.keeps_format)
        return found

    def read_prompt(self, row: Row, shape: Shape, escape: Escape) -> Conversation | str:
        """A row without its last answer, for generation."""
        if isinstance(shape.text, RowTemplate):
            return start_of_text(row, shape.text)
        content = self.read(row, replace(shape, answer=None), escape, [])
        return content if isinstance(content, str) else without_answer(content)


@dataclass
class Source:
    """An open file. Its shape is that of its first row."""

    reading: Reading
    shape: Shape
    first: Row
    entries: Iterator["Entry"]
    want: Want = Want.TRAINING


class Entry(NamedTuple):
    """A row of a file, and the rows that it gives. Most give only themselves."""

    row: Row
    members: list[Row]
    events: Events


def open_files(
    paths: Sequence[str], reading: Reading, find_results: FindResults, want: Want = Want.TRAINING
) -> list[Source]:
    sources = []
    rules = FileRules(reading.fits, want, reading.encoding)
    for name, path in find_files(paths, find_results, want).items():
        source = open_rows(read_rows(name, path, rules), reading)
        source.want = want
        sources.append(source)

        shape = source.shape
        optional = [column for column in shape.optional if column in source.first.columns]
        used = ", ".join(dict.fromkeys(shape.columns + optional))
        reason = f"{shape.name}, from {used}"
        if reading.grouping.rows:
            reason = f"{used}, as the objective gives them"
        unused = unused_columns(source.first, shape)
        if unused:
            reason += f"; not used: {', '.join(map(shown_name, unused))}"
        shown = "the bundled, model-written sample" if path == SAMPLE else name
        chose("held-out data" if want is Want.HELD_OUT else "data", shown, reason)
        if dialects.sides_of(unused) and reading.answers:
            note("To train on the preference for chosen over rejected, add --objective dpo.")
    return sources


def shown_name(name: str) -> str:
    return name if name.isprintable() else repr(name)


def unused_columns(row: Row, shape: Shape) -> list[str]:
    used = {*shape.columns, *shape.optional}
    if str(row.columns.get(dialects.VERDICT)).lower() in ("true", "false"):
        used.add(dialects.VERDICT)
    return [name for name in row.columns if name not in used]


def open_rows(rows: Iterator[Row], reading: Reading) -> Source:
    entries = (Entry(row, members_of(row, reading), []) for row in rows)
    read = []
    for entry in entries:
        read.append(entry)
        if entry.members:
            break
    else:
        raise InputError(f"{read[0].row.file}: the objective gives nothing for any row. Check it.")
    first = read[-1].members[0]
    shape = reading.detect(first.columns)
    if shape is None:
        raise unknown_shape(first, reading.templates, reading.keeps_format)
    return Source(reading, shape, first, chain(read, entries))


def members_of(row: Row, reading: Reading) -> list[Row]:
    for name in reading.ignored:
        row.columns.pop(column(name), None)
    expand = reading.grouping.rows
    members = expanded(row, expand) if expand else [row]
    try:
        return members if any(reading.templates) else list(map(with_lists, members))
    except InputError as error:
        raise row.error(str(error)) from None


def expanded(row: Row, expand: Callable[[Json], list[Json]]) -> list[Row]:
    try:
        given = expand(row.columns)
    except KeyError as error:
        raise row.error(
            f"the objective needs the column {error}, and the columns are {listed(row.columns)}. "
            "Add it, or rename one."
        ) from None
    except InputError as error:
        raise row.error(str(error)) from None
    if not isinstance(given, list | tuple):
        raise row.error(f"the objective gives a {type(given).__name__}. Return a list of rows.")
    return [make_row(row.file, row.number, row.line, value) for value in given]


def each_entry(sources: list[Source]) -> Iterator[tuple[Entry, Source]]:
    for source in sources:
        first_columns = source.first.columns.keys()
        seen = set(first_columns)
        for entry in source.entries:
            for row in entry.members:
                if row.columns.keys() == first_columns:
                    continue
                check_same_shape(row, source)
                seen |= row.columns.keys()
                for name in unused_columns(row, source.shape):
                    if name not in first_columns:
                        entry.events.append(f"with the column {name[:80]!r}, which is not used")
            yield entry, source
        # A column that no row has is a misspelling, not an optional field.
        reading = source.reading
        if reading.answers and not seen.issuperset(source.shape.columns):
            raise unknown_shape(source.first, reading.templates, reading.keeps_format)


def check_same_shape(row: Row, source: Source) -> None:
    """Rows may differ in their optional columns, but not in the prompt's and the answer's."""
    shape = source.reading.detect(row.columns)
    needed = 2 if source.reading.answers and not source.shape.chat else 1
    if shape is None or shape.columns[:needed] != source.shape.columns[:needed]:
        raise row.error(
            f"its columns are {listed(row.columns)}, but the first row's are "
            f"{listed(source.first.columns)}. Give all rows of a file one shape."
        )
