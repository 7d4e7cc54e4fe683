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
from minilora.errors import InputError
from minilora.system.disk import Json, read_bytes, read_text
from minilora.system.messages import note

MAX_ROW = 2**24  # characters; a plain text file may be longer
MAX_DEPTH = 64
GAP = re.compile(r"[\s\ufeff]*")
# JSON can spell half of a UTF-16 surrogate pair, which is no character.
HALF = re.compile("[\ud800-\udfff]")
ESCAPED_HALF = re.compile(r"\\u[dD][89a-fA-F]")
TOO_DEEP = f"nested more than {MAX_DEPTH} deep. Flatten it."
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
        return numbered(name, parquet_rows(name, path))
    text = read_text(path, name)
    found: Found
    if not text or text.isspace():
        found = iter(())
    elif kind == ".csv":
        found = table_rows(name, text, ",;\t|", fits)
    elif kind == ".tsv":
        found = table_rows(name, text, "\t,;|", fits)
    elif kind in (".txt", ".md", ".markdown"):
        found = iter([(None, {"text": text})])
    else:
        found = json_rows(name, text, fits)
    return numbered(name, found)


def numbered(name: str, found: Found) -> Iterator[Row]:
    number = 0
    for number, (line, value) in enumerate(found, 1):
        yield make_row(name, number, line, value)
    if number == 0:
        raise InputError(f"{name} has no rows. Add some, or give another file.")


def make_row(file: str, number: int, line: int | None, value: Any) -> Row:
    row = Row(file, number, line, {})
    if not isinstance(value, dict):
        shown = json.dumps(value, default=str)[:40]
        raise row.error(f'{shown} is not an object. Write rows such as {{"text": "..."}}.')
    row.columns.update((column(key), cell) for key, cell in value.items())
    if len(row.columns) < len(value):
        raise row.error(f"two of the columns {list(value)} have one name. Rename one.")
    return row


def depth(value: Any) -> int:
    """It goes a level at a time, since recursion would overflow on the values that it is for."""
    count = 0
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return count
        count += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container


def skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    return gap.end() if gap else position


def json_rows(name: str, text: str, fits: Fits) -> Found:
    """Objects one after another, in any layout. An array is opened and read an item at a time."""
    decoder = json.JSONDecoder(parse_float=Number, strict=False)
    number = 0
    line = 1
    line_counted_to = 0
    in_array = False
    start = skip_gap(text, 0)
    while start < len(text):
        is_bracket = text[start] == ("]" if in_array else "[")
        if is_bracket:
            in_array = not in_array
        if is_bracket or (text[start] == "," and number):
            start = skip_gap(text, start + 1)
            continue
        number += 1
        line += text.count("\n", line_counted_to, start)
        line_counted_to = start
        row = Row(name, number, line, {})
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise row.error(TOO_DEEP) from None
        except ValueError as error:
            raise row.error(f"not valid JSON ({error}). Fix or remove the row.") from None

        is_whole_file = number == 1 and not in_array and skip_gap(text, end) == len(text)
        items = unwrap(value, fits) if is_whole_file else [value]
        may_hold_a_half = ESCAPED_HALF.search(text, start, end)
        for index, item in enumerate(items):
            if item is not value:
                row = Row(name, index + 1, None, {})
            if end - start > MAX_ROW and (item is value or len(str(item)) > MAX_ROW):
                raise row.error(f"longer than {MAX_ROW:,} characters. Split it.")
            if depth(item) > MAX_DEPTH:
                raise row.error(TOO_DEEP)
            if may_hold_a_half and HALF.search(json.dumps(item, ensure_ascii=False)):
                raise row.error("half of a \\uD800 pair is not a character. Fix the row.")
            yield row.line, item
        start = skip_gap(text, end)
    if in_array:
        raise InputError(f"{name} ends inside its array, after row {number}. Copy it again.")


def unwrap(value: Any, fits: Fits) -> list[Any]:
    """The rows in a file's only object: itself, a list under some key, or a data frame."""
    if not isinstance(value, dict):
        return [value]
    lists = {key: items for key, items in value.items() if isinstance(items, list) and items}
    tables = {key: items for key, items in lists.items() if isinstance(items[0], dict)}
    if fits(map(column, value)):
        # A data frame stores each column as a list, or as a dict with a key for each row.
        series = []
        for cell in value.values():
            series.append(list(cell.values()) if isinstance(cell, dict) else cell)
        all_flat = all(isinstance(cells, list) and depth(cells) == 1 for cells in series)
        if all_flat and len({len(cells) for cells in series}) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*series, strict=True)]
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
    reader = csv.reader(lines, delimiter=delimiter, **options)
    line = 1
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
            usable = fits(names)
            width = len(set(names) - {""})
            # With no usable header, we guess one for the error: the first line of the usual width.
            as_wide = 0
            if width > 1 and not usable:
                as_wide = sum(len(other) == len(cells) for _, other in head)
            preference = (usable, width > 1, as_wide, -line, width, -order)
            candidates.append((preference, delimiter, line, names))
    if not candidates:
        return delimiters[0], 0, []
    _, delimiter, line, names = max(candidates)
    return delimiter, line, names


def table_rows(name: str, text: str, delimiters: str, fits: Fits) -> Found:
    delimiter, start, header = find_header(text, delimiters, fits)
    if start > 1:
        note(f"{name}: the header is on line {start}; what stands above it is not data.")
        text = "\n" * (start - 1) + text.split("\n", start - 1)[-1]
    named = [cell for cell in header if cell]
    if len(set(named)) < len(named) and fits(named):
        raise InputError(f"{name}, line {start}: two columns have one name. Rename one.")
    if len(header) == 1:
        delimiter = "\0"  # There is one column, so a comma is part of the text.
    options: Json = {"strict": True}
    if len(header) > 1:
        options["skipinitialspace"] = spaces_are_layout(name, text, delimiter)
    if delimiter == "\t" and not uses_quotes(text, len(header)):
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


def spaces_are_layout(name: str, text: str, delimiter: str) -> bool:
    """In `a, b` the space may be layout or text. It is layout only if every delimiter has one."""
    sample = text.lstrip("\n")[:100_000]
    if has_space_after(sample, delimiter):
        note(f"{name}: a space follows every {delimiter!r}, so it is not part of the cells.")
        return True
    header_line = sample.partition("\n")[0]
    if has_space_after(header_line, delimiter):
        note(
            f"{name}: a space follows {delimiter!r} in the header but not in every row, so it "
            "stays part of the cells. If that is wrong, remove those spaces."
        )
    return False


def has_space_after(text: str, delimiter: str) -> bool:
    unquoted = re.sub(r'"[^"]*("|\Z)', '"', text)
    return not re.search(rf"{re.escape(delimiter)}[^ \n]", unquoted)


def uses_quotes(text: str, width: int) -> bool:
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
