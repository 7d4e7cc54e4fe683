"""From the files of --data to open sources of rows, each with its shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from minilora.data.files import SAMPLE, FindResults, find_files
from minilora.data.rows import Row, make_row, read_rows
from minilora.data.shapes import Shape, detect, unknown_shape
from minilora.data.templates import Templates
from minilora.errors import InputError
from minilora.system.disk import Json
from minilora.system.messages import chose


@dataclass(frozen=True)
class Reading:
    """How rows are to be read."""

    templates: Templates
    answers: bool = True  # Rows to generate from need none.
    expand: Callable[[Json], list[Json]] | None = None  # an objective's own rows for each row

    def detect(self, columns: Iterable[str]) -> Shape | None:
        return detect(columns, self.templates, self.answers)


class Entry(NamedTuple):
    """A row of a file, and the rows that it gives. Most give only themselves."""

    row: Row
    members: list[Row]


@dataclass
class Source:
    """An open file. Its shape is that of its first row."""

    reading: Reading
    shape: Shape
    first: Row
    entries: Iterator[Entry]


def open_files(
    paths: Sequence[str], reading: Reading, find_results: FindResults, held_out: bool = False
) -> list[Source]:
    sources = []
    for name, path in find_files(paths, find_results, held_out).items():
        rows = read_rows(name, path, lambda columns: reading.detect(columns) is not None)
        source = open_rows(rows, reading)
        sources.append(source)

        shape = source.shape
        reason = f"{shape.name}, from {', '.join(dict.fromkeys(shape.columns))}"
        used = (*shape.columns, *shape.optional)
        unused = [column for column in source.first.columns if column not in used]
        if reading.expand:
            reason += ", as the objective gives them"
        if unused:
            reason += f"; not used: {', '.join(unused)}"
        shown = "the bundled, model-written sample" if path == SAMPLE else name
        chose("held-out data" if held_out else "data", shown, reason)
    return sources


def open_rows(rows: Iterator[Row], reading: Reading) -> Source:
    entries = (Entry(row, expanded(row, reading)) for row in rows)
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
        raise unknown_shape(first, reading.templates)
    return Source(reading, shape, first, chain(read, entries))


def expanded(row: Row, reading: Reading) -> list[Row]:
    if reading.expand is None:
        return [row]
    try:
        given = reading.expand(row.columns)
    except KeyError as error:
        raise row.error(
            f"the objective needs the column {error}, and the columns are {list(row.columns)}. "
            "Add it, or rename one."
        ) from None
    except InputError as error:
        raise row.error(str(error)) from None
    if not isinstance(given, list | tuple):
        raise row.error(f"the objective gives a {type(given).__name__}. Return a list of rows.")
    return [make_row(row.file, row.number, row.line, value) for value in given]


def each_entry(sources: list[Source]) -> Iterator[tuple[Entry, Shape]]:
    for source in sources:
        seen = set(source.first.columns)
        for entry in source.entries:
            for row in entry.members:
                if row.columns.keys() != source.first.columns.keys():
                    check_same_shape(row, source)
                    seen |= row.columns.keys()
            yield entry, source.shape
        # A column that no row has is a misspelling, not an optional field.
        if source.reading.answers and not seen.issuperset(source.shape.columns):
            raise unknown_shape(source.first, source.reading.templates)


def check_same_shape(row: Row, source: Source) -> None:
    """Rows may differ in their optional columns, but not in the prompt's and the answer's."""
    shape = source.reading.detect(row.columns)
    needed = 2 if source.reading.answers else 1
    if shape is None or shape.columns[:needed] != source.shape.columns[:needed]:
        raise row.error(
            f"its columns are {list(row.columns)}, but the first row's are "
            f"{list(source.first.columns)}. Give all rows of a file one shape."
        )
