"""CSV and TSV -> rows, whatever the separator, and whatever stands above the header."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from minilora.data.row import MAX_ROW, TOO_LONG, Fits, Found, Row, column
from minilora.errors import InputError
from minilora.system.disk import Json
from minilora.system.messages import note

Record = tuple[int, list[str]]  # the line that it starts on, and its cells


def records(text: str, delimiter: str, **options: Any) -> Iterator[Record]:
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
    doubted = []
    for order, delimiter in enumerate(delimiters):
        head: list[Record] = []
        with suppress(csv.Error):
            head.extend(islice(records(text, delimiter), 30))
        for line, cells in head:
            names = [column(cell).lstrip("#").strip().strip('"') for cell in cells]
            usable = fits(names) > 0
            if fits(names) == 1 and continues_a_table(line, cells, head):
                usable = False  # One known name is no proof: a cell may just say "text".
                doubted.append(line)
            width = len(set(names) - {""})
            # With no usable header, we guess one for the error: the first line of the usual width.
            as_wide = 0
            if width > 1 and not usable:
                as_wide = sum(len(other) == len(cells) for _, other in head)
            preference = (usable, width > 1, as_wide, -line, width, -order)
            candidates.append((preference, delimiter, line, names))
    if not candidates:
        return delimiters[0], 0, []
    (usable, *_), delimiter, line, names = max(candidates)
    if doubted and not usable:
        note(
            f"Line {doubted[0]} has a column's name, but stands among rows like it, so it is read "
            "as a row. If it is the header, delete the lines above it."
        )
    return delimiter, line, names


def continues_a_table(line: int, cells: list[str], head: list[Record]) -> bool:
    """Are the lines above this one rows like it, rather than a title?"""
    above = [(start, other) for start, other in head if start < line]
    if len(cells) == 1:
        return [start for start, _ in above[-2:]] == [line - 2, line - 1]
    filled = [sum(bool(cell.strip()) for cell in other) for _, other in above]
    as_wide = [len(other) == len(cells) for _, other in above]
    return any(wide and count > 1 for wide, count in zip(as_wide, filled, strict=True))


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
            problem = f"a cell is {TOO_LONG}"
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
