"""A file's text -> rows of columns, however the tool that wrote it laid them out."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from minilora.data.files import kind_of
from minilora.disk import Json, read_bytes, read_text
from minilora.messages import InputError, note

MAX_ROW = 2**24  # characters; a plain text file may be longer
MAX_DEPTH = 64
GAP = re.compile(r"[\s\ufeff]*")
HALF, ESCAPED_HALF = re.compile("[\ud800-\udfff]"), re.compile(r"\\u[dD][89a-fA-F]")
Fits = Callable[[Iterable[str]], bool]  # are these the columns of a usable row?
Found = Iterator[tuple[int | None, Any]]  # each value, after the line that it starts on


class Row(NamedTuple):
    file: str
    number: int  # from 1
    line: int | None
    columns: Json

    def error(self, problem: str) -> InputError:
        line = f" (line {self.line})" if self.line not in (None, self.number) else ""
        return InputError(f"{self.file}, row {self.number}{line}: {problem}")


class Number(float):
    """A JSON number that remembers its spelling, so that 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text


def column(name: object) -> str:
    return str(name).strip().lower()


def read_rows(name: str, path: Path, fits: Fits) -> Iterator[Row]:
    kind = kind_of(name)
    if kind == ".parquet":
        found = parquet_rows(name, path)
    elif not (text := read_text(path, name)) or text.isspace():
        found = iter(())
    elif kind in (".csv", ".tsv"):
        found = table_rows(name, text, "\t,;|" if kind == ".tsv" else ",;\t|", fits)
    elif kind in (".txt", ".md", ".markdown"):
        found = iter([(None, {"text": text})])
    else:
        found = json_rows(name, text, fits)
    return numbered(name, found)


def numbered(name: str, found: Found) -> Iterator[Row]:
    row = None
    for number, (line, value) in enumerate(found, 1):
        row = Row(name, number, line, {})
        if not isinstance(value, dict):
            shown = json.dumps(value)[:40]
            raise row.error(f'{shown} is not an object. Write rows such as {{"text": "..."}}.')
        row.columns.update((column(key), cell) for key, cell in value.items())
        if len(row.columns) < len(value):
            raise row.error(f"two of the columns {list(value)} have one name. Rename one.")
        yield row
    if row is None:
        raise InputError(f"{name} has no rows. Add some, or give another file.")


def depth(value: Any) -> int:
    level, count = [value], 0
    while level := [item for item in level if isinstance(item, dict | list)]:
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
        count += 1
    return count


def json_rows(name: str, text: str, fits: Fits) -> Found:
    """Objects one after another, in any layout. An array is opened and read an item at a time."""
    decoder = json.JSONDecoder(parse_float=Number, strict=False)
    at, line, counted, number, in_array = 0, 1, 0, 0, False

    def skip(position: int) -> int:
        return gap.end() if (gap := GAP.match(text, position)) else position

    while (at := skip(at)) < len(text):
        if text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        if text[at] == "," and number:
            at += 1
            continue
        line, counted, number = line + text.count("\n", counted, at), at, number + 1
        row, deep = Row(name, number, line, {}), f"nested more than {MAX_DEPTH} deep. Flatten it."
        try:
            value, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise row.error(deep) from None
        except ValueError as error:
            raise row.error(f"not valid JSON ({error}). Mend or remove the row.") from None
        alone = number == 1 and not in_array and skip(end) == len(text)
        rows = unwrap(value, fits) if alone else [value]
        halves = ESCAPED_HALF.search(text, at, end)
        for offset, item in enumerate(rows):
            if item is not value:
                row = Row(name, offset + 1, None, {})
            if end - at > MAX_ROW and (item is value or len(str(item)) > MAX_ROW):
                raise row.error(f"longer than {MAX_ROW:,} characters. Split it.")
            if depth(item) > MAX_DEPTH:
                raise row.error(deep)
            if halves and HALF.search(json.dumps(item, ensure_ascii=False)):
                raise row.error("half of a \\uD800 pair is not a character. Mend the row.")
            yield row.line, item
        at = end
    if in_array:
        raise InputError(f"{name} ends inside its array, after row {number}. Copy it again.")


def unwrap(value: Any, fits: Fits) -> list[Any]:
    """The rows in a file's only object: itself, a list under some key, or a data frame."""
    if not isinstance(value, dict):
        return [value]
    lists = {key: v for key, v in value.items() if isinstance(v, list) and v}
    tables = {key: v for key, v in lists.items() if isinstance(v[0], dict)}
    if fits(map(column, value)):
        cells = [list(v.values()) if isinstance(v, dict) else v for v in value.values()]
        by_column = all(isinstance(c, list) and len(c) == len(cells[0]) for c in cells)
        if by_column and not tables and all(depth(c) == 1 for c in cells):
            return [dict(zip(value, row, strict=True)) for row in zip(*cells, strict=True)]
        return [value]
    if "columns" in lists and "data" in lists and not tables:
        with suppress(TypeError, ValueError):
            return [dict(zip(value["columns"], row, strict=True)) for row in value["data"]]
    if len(tables) == 1:
        return next(iter(tables.values()))
    return [value]


def records(text: str, delimiter: str, **options: Any) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record that is not blank, with the line that it starts on."""
    csv.field_size_limit(MAX_ROW)
    lines = (found[0] for found in re.finditer(r".*\n|.+", text))
    reader, line = csv.reader(lines, delimiter=delimiter, **options), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(line, str(error)) from None


def find_header(text: str, delimiters: str, fits: Fits) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the header. Titles and notes may stand above it."""
    candidates = []
    for order, delimiter in enumerate(delimiters):
        head: list[tuple[int, list[str]]] = []
        with suppress(csv.Error):
            head.extend(islice(records(text, delimiter), 30))
        for line, cells in head:
            names = [column(cell).lstrip("#").strip().strip('"') for cell in cells]
            usable, width = fits(names), len(set(names) - {""})
            # With no usable header, guess one for the error: the first line of the usual width.
            usual = sum(len(other) == len(cells) for _, other in head) if width > 1 else 0
            rank = (usable, width > 1, 0 if usable else usual, -line, width, -order)
            candidates.append((rank, delimiter, line, names))
    return max(candidates)[1:] if candidates else (delimiters[0], 0, [])


def table_rows(name: str, text: str, delimiters: str, fits: Fits) -> Found:
    delimiter, start, header = find_header(text, delimiters, fits)
    if start > 1:
        note(f"{name}: the header is on line {start}; what stands above it is not data.")
        text = "\n" * (start - 1) + text.split("\n", start - 1)[-1]
    named = [cell for cell in header if cell]
    if len(set(named)) < len(named) and fits(named):
        raise InputError(f"{name}, line {start}: two columns have one name. Rename one.")
    if len(header) == 1:
        delimiter = "\0"  # one column, so a comma is part of the text
    options: Json = {"strict": True}
    if len(header) > 1 and spaced(text.lstrip("\n"), delimiter):
        note(f"{name}: a space follows every {delimiter!r}, so it is not part of the cells.")
        options["skipinitialspace"] = True
    if delimiter == "\t" and not quoted(text, len(header)):
        options["quoting"] = csv.QUOTE_NONE
    number = 0
    try:
        for line, cells in islice(records(text, delimiter, **options), 1, None):
            if [column(cell) for cell in cells] == header and len(header) > 1:
                note(f"{name}, line {line}: the header again, so not a row.")
                continue
            number += 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise Row(name, number, line, {}).error(
                    f"{len(cells)} cells under {len(header)} columns. "
                    f"Put double quotes around a cell that holds {delimiter!r}."
                )
            cells += [""] * (len(header) - len(cells))
            yield line, {key: cell for key, cell in zip(header, cells, strict=False) if key}
    except csv.Error as error:
        line, cause = error.args
        problem = f"{cause}. Close each quoted cell, and double the quotes inside it."
        if "limit" in cause:
            problem = f"a cell is longer than {MAX_ROW:,} characters. Split it."
        raise Row(name, number + 1, line, {}).error(problem) from None


def spaced(text: str, delimiter: str) -> bool:
    unquoted = re.sub(r'"[^"]*("|\Z)', '"', text[:100_000])
    return not re.search(rf"{re.escape(delimiter)}[^ \n]", unquoted)


def quoted(text: str, width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file. Most scripts do not, so `"` is plain text."""
    if any(len(cells) != width for _, cells in records(text, "\t", quoting=csv.QUOTE_NONE)):
        return True
    cells = re.findall(r'(?:^|\t)("[^\t\n]*)', text, re.MULTILINE)
    return all(re.fullmatch(r'"([^"]|"")*+"', cell) for cell in cells)


def parquet_rows(name: str, path: Path) -> Found:
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{name} is Parquet. Run `pip install pyarrow`, or use JSONL.") from None
    try:
        source = pyarrow.BufferReader(read_bytes(path, name)) if name.endswith(".gz") else path
        for batch in pyarrow.parquet.ParquetFile(source).iter_batches(1024):
            yield from ((None, row) for row in batch.to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{name} is not a whole Parquet file: {error} Copy it again.") from None
