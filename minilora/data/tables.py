"""CSV and TSV -> rows, whatever the separator, and whatever stands above the header."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import Any

from minilora.data.rows import MAX_ROW, Fits, Found, column
from minilora.errors import InputError
from minilora.system.terminal import note

Line = tuple[int, list[str]]  # its number, and its cells. A quoted cell may go on to later lines.


def split_lines(name: str, text: str, delimiter: str, **options: Any) -> Iterator[Line]:
    """Each line that is not blank."""
    csv.field_size_limit(MAX_ROW)
    lines = (found[0] for found in re.finditer(r".*\n|.+", text))
    reader = csv.reader(lines, delimiter=delimiter, **options)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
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
            head.extend(islice(split_lines("", text, delimiter), 30))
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


def table_rows(name: str, text: str, delimiters: str, fits: Fits) -> Found:
    delimiter, start, header = find_header(text, delimiters, fits)
    if start > 1:
        note(f"{name}: the header is on line {start}; what stands above it is not data.")
        text = "\n" * (start - 1) + text.split("\n", start - 1)[-1]
    named = list(filter(None, header))
    if len(set(named)) < len(named) and fits(named):
        raise InputError(f"{name}, line {start}: two columns have one name. Rename one.")
    if len(header) == 1:
        delimiter = "\0"  # There is one column, so a comma is part of the text.
    is_unquoted = delimiter == "\t" and not uses_quotes(name, text, len(header))
    lines = split_lines(
        name,
        text,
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
    if any(
        len(cells) != width for _, cells in split_lines(name, text, "\t", quoting=csv.QUOTE_NONE)
    ):
        return True
    cells = re.findall(r'(?:^|\t)("[^\t\n]*)', text, re.MULTILINE)
    return all(re.fullmatch(r'"([^"]|"")*+"', cell) for cell in cells)
