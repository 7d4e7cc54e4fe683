"""A file -> rows of columns, however the tool that wrote it laid them out."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from minilora.data.dialects import are_turns, is_turn
from minilora.data.files import PROSE, Split, choose_splits, is_named_for, is_split, kind_of
from minilora.data.rows import DECODER, MAX_ROW, Row, column, listed, naming
from minilora.errors import InputError
from minilora.system.disk import (
    MAX_UNPACKED,
    TOO_DEEP,
    Json,
    check_json,
    read_bytes,
    read_starts,
    read_text,
)
from minilora.system.terminal import note

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
NOT_A_GAP = re.compile(r"[^\s\ufeff]")

# How many of these columns would a row be read from? It is 0 if they are no known shape.
Fits = Callable[[Iterable[str]], int]
Found = Iterator[tuple[int | None, Any]]  # each row's value, after the line that it starts on


def read_rows(
    name: str, path: Path, fits: Fits, split: Split, encoding: str | None
) -> Iterator[Row]:
    kind = kind_of(name)
    if kind == ".parquet":
        found = parquet_rows(name, path)
    else:
        # JSON is Unicode by its specification, so there nothing is guessed.
        starts = read_starts(path, encoding, guess="json" not in kind)
        if kind in PROSE:  # The whole file is one row, which may have any length.
            yield make_row({"text": read_text(path, encoding, guess=True)}, name, 1)
            return
        if kind in DELIMITERS:
            found = table_rows(name, starts, DELIMITERS[kind], fits)
        else:
            found = json_rows(name, JsonText(starts), fits, split)

    for number, (line, value) in enumerate(found, 1):
        row = make_row(value, name, number, line)
        with naming(row):
            source = repr(row)
            if len(source) > MAX_ROW:
                raise InputError(f"longer than {MAX_ROW:,} characters. Split it.")
            check_json(row, source)
        yield row


def make_row(value: Any, file: str, number: int, line: int | None = None) -> Row:
    row = Row(file, number, line)
    if are_turns(value):
        value = {"messages": value}
    if not isinstance(value, dict):
        raise InputError(f'{row.place} is not an object. Write rows such as {{"text": "..."}}.')
    row.update(zip(map(column, value), value.values(), strict=True))
    if len(row) < len(value):
        raise InputError(f"{row.place}: two of {listed(value)} have one name. Rename one.")
    return row


class JsonText:
    """The start of a file. It grows whenever what is looked for is not all there."""

    def __init__(self, starts: Iterator[str]) -> None:
        self.starts = starts
        self.text = ""

    def grows(self) -> bool:
        shorter = self.text
        self.text = next(self.starts, shorter)
        return self.text is not shorter

    def next_mark(self, position: int) -> re.Match[str] | None:
        found = NOT_A_GAP.search(self.text, position)
        return self.next_mark(position) if not found and self.grows() else found

    def decode(self, position: int) -> tuple[Any, int]:
        """The value there, and where it ends. Or else what is wrong with it, and 0."""
        try:
            return DECODER.raw_decode(self.text, position)
        except RecursionError:
            return TOO_DEEP, 0
        except ValueError as error:
            cause = f"not valid JSON ({error}). Fix or remove the row."
        return self.decode(position) if self.grows() else (cause, 0)


def json_rows(name: str, file: JsonText, fits: Fits, split: Split) -> Found:
    """Objects one after another, in any layout. An array is opened and read an item at a time."""
    number = 0
    line = 1
    line_counted_to = 0
    in_array = False
    end = 0
    while found := file.next_mark(end):
        start, end = found.span()
        if found[0] == "," and number:
            continue
        opens = found[0] == "[" and not in_array and not starts_with_a_turn(file, end, fits)
        if opens or (found[0] == "]" and in_array):
            in_array = opens
            continue
        number += 1
        line += file.text.count("\n", line_counted_to, start)
        line_counted_to = start
        value, end = file.decode(start)
        if not end:
            raise InputError(f"{Row(name, number, line).place}: it is {value}")

        is_whole_file = number == 1 and not in_array and not file.next_mark(end)
        items = unwrap(name, value, fits, split) if is_whole_file else None
        if items is None:
            yield line, value
        for item in items or ():
            yield None, item
    if in_array:
        raise InputError(f"{name} ends inside its array, after row {number}. Copy it again.")


def starts_with_a_turn(file: JsonText, position: int, fits: Fits) -> bool:
    """Then the array is one chat, and not a list of rows."""
    found = file.next_mark(position)
    return bool(found and is_only_a_turn(file.decode(found.start())[0], fits))


def is_only_a_turn(value: Any, fits: Fits) -> bool:
    return is_turn(value) and not fits(map(column, value))


def unwrap(name: str, value: Any, fits: Fits, split: Split) -> list[Any] | None:
    """The rows in a file's only object: a list under some key, or a data frame. Or it is a row."""
    if not isinstance(value, dict):
        return None
    if fits(map(column, value)):
        return frame_rows(value)
    firsts = {key: items[0] for key, items in value.items() if isinstance(items, list) and items}
    if "columns" in firsts and not isinstance(firsts.get("data", {}), dict):
        with suppress(TypeError, ValueError):
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]

    keys = [
        key
        for key, first in firsts.items()
        if are_turns(first) or (isinstance(first, dict) and not is_only_a_turn(first, fits))
    ]
    if any(map(is_split, keys)):
        keys = choose_splits(keys, split, name)
    elif len(keys) != 1:
        return None
    # The test split is best kept for the end, so a validation split comes first.
    key = min(keys, key=lambda key: is_named_for(key, "test|testing"))
    note(f"From {name}: only the list {key!r}, of {listed(value)}")
    return value[key]


def frame_rows(value: Json) -> list[Json] | None:
    """A data frame stores each column as a list, or as a dict with the same labels for its rows."""
    if len({frozenset(cell) for cell in value.values() if isinstance(cell, dict)}) > 1:
        return None
    series = [list(cell.values()) if isinstance(cell, dict) else cell for cell in value.values()]
    for cells in series:
        if not isinstance(cells, list) or not {dict, list}.isdisjoint(map(type, cells)):
            return None
    with suppress(ValueError):  # Their lengths differ.
        return [dict(zip(value, row, strict=True)) for row in zip(*series, strict=True)]
    return None


def parquet_rows(name: str, path: Path) -> Found:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{name} is Parquet. Run `pip install pyarrow`, or use JSONL.") from None
    try:
        source = pyarrow.BufferReader(read_bytes(path)) if name.endswith(".gz") else path
        file = pyarrow.parquet.ParquetFile(source)
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            # A character takes up to four bytes.
            if group.total_byte_size > min(MAX_UNPACKED, 4 * MAX_ROW * (group.num_rows or 1)):
                raise InputError(
                    f"{name}: a group of rows unpacks to {group.total_byte_size:,} bytes at once. "
                    "Write it with shorter rows, or a smaller row_group_size."
                )
        for batch in file.iter_batches(32):
            for row in batch.to_pylist():
                yield None, without_padding(row)
    except (OSError, UnicodeError, OverflowError, pyarrow.ArrowException) as error:
        raise InputError(f"{name} is not a whole Parquet file: {error} Copy it again.") from None


def without_padding(cell: Any, in_list: bool = False) -> Any:
    """Parquet gives each object in a list the keys of all others, as nulls that nobody wrote."""
    if isinstance(cell, list):
        return [without_padding(item, in_list=True) for item in cell]
    if not isinstance(cell, dict):
        return cell
    kept = [key for key in cell if cell[key] is not None or not in_list]
    return {key: without_padding(cell[key], in_list) for key in kept}


# CSV and TSV, whatever the separator, and whatever stands above the header.

Line = tuple[int, list[str]]  # its number, and its cells. A quoted cell may go on to later lines.


def lines_of(starts: Iterable[str]) -> Iterator[str]:
    position = 0
    for text in starts:
        while end := text.find("\n", position) + 1:
            yield text[position:end]
            position = end
    yield text[position:]


def split_lines(name: str, lines: Iterable[str], delimiter: str, **options: Any) -> Iterator[Line]:
    """Each line that is not blank."""
    csv.field_size_limit(MAX_ROW)
    reader = csv.reader(lines, delimiter=delimiter, **options)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip() not in ("", "```"):  # A table copied from Markdown ends so.
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: {error}. Close each quoted cell, double the quotes inside it, "
            "and split a cell that is longer than the limit."
        ) from None


def find_header(text: str, delimiters: str, fits: Fits) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the header. Titles and notes may stand above it."""
    candidates = []
    for order, delimiter in enumerate(delimiters):
        head: list[Line] = []
        with suppress(InputError):
            head.extend(islice(split_lines("", lines_of([text]), delimiter), 30))
        for line, cells in head:
            names = [column(cell).lstrip("#").strip().strip('"') for cell in cells]
            # Among rows like it, one known name is no proof: a cell may just say "text".
            usable = fits(names) > continues_a_table(line, cells, head)
            width = len(set(names) - {""})
            # With no usable header, we guess one for the error: the first line of the usual width.
            as_wide = 0
            if width > 1 and not usable:
                as_wide = sum(len(other) == len(cells) for _, other in head)
            preference = (usable, width > 1, as_wide, -line, width, -order)
            candidates.append((preference, delimiter, line, names))
    return max(candidates, default=((), delimiters[0], 0, []))[1:]


def continues_a_table(line: int, cells: list[str], head: list[Line]) -> bool:
    """Are the lines above this one rows like it, rather than a title?"""
    if len(cells) == 1:
        return {line - 2, line - 1} <= dict(head).keys()
    above = [other for start, other in head if start < line and len(other) == len(cells)]
    return any(sum(bool(cell.strip()) for cell in other) > 1 for other in above)


def table_rows(name: str, starts: Iterator[str], delimiters: str, fits: Fits) -> Found:
    text = next(starts)
    delimiter, start, header = find_header(text, delimiters, fits)
    if delimiter == "\t":  # Any line may show what its quotes mean.
        *_, text = text, *starts
    texts = lines_of(chain([text], starts))
    if start > 1:
        note(f"{name}: the header is on line {start}; what stands above it is not data.")
        texts = chain("\n" * (start - 1), islice(texts, start - 1, None))
        text = text.split("\n", start - 1)[-1]
    named = list(filter(None, header))
    if len(set(named)) < len(named) and fits(named):
        raise InputError(f"{name}, line {start}: two columns have one name. Rename one.")
    if len(header) == 1:
        delimiter = "\0"  # There is one column, so a comma is part of the text.
    is_unquoted = delimiter == "\t" and not uses_quotes(name, text, len(header))
    lines = split_lines(
        name,
        texts,
        delimiter,
        strict=True,
        skipinitialspace=len(header) > 1 and spaces_are_layout(name, text, delimiter),
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
    )
    for line, cells in islice(lines, 1, None):
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{name}, line {line}: {len(cells)} cells under {len(header)} columns. Put double "
                f"quotes around a cell that holds {delimiter!r}."
            )
        if list(map(column, cells)) == header and len(header) > 1:
            note(f"{name}, line {line}: the header again, so not a row.")
        else:
            yield line, {key: cell for key, cell in zip_longest(header, cells, fillvalue="") if key}


def spaces_are_layout(name: str, text: str, delimiter: str) -> bool:
    """In `a, b` the space may be layout or text. It is layout only if every delimiter has one."""
    unquoted = re.sub(r'"[^"]*("|\Z)', '"', text.lstrip("\n")[:100_000])
    if re.search(rf"{re.escape(delimiter)}[^ \n]", unquoted):
        return False
    note(f"{name}: a space follows every {delimiter!r}, so it is not part of the cells.")
    return True


def uses_quotes(name: str, text: str, width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most scripts do not, so `"` is plain text."""
    lines = split_lines(name, lines_of([text]), "\t", quoting=csv.QUOTE_NONE)
    if any(len(cells) != width for _, cells in lines):
        return True
    cells = re.findall(r'(?:^|\t)("[^\t\n]*)', text, re.MULTILINE)
    return all(re.fullmatch(r'"([^"]|"")*+"', cell) for cell in cells)
