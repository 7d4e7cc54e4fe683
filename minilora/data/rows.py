"""A row of a file, and the values that its cells spell."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from textwrap import shorten
from typing import Any

from minilora.chat.conversation import Number, as_text
from minilora.errors import InputError
from minilora.system.disk import TOO_DEEP, check_json

MAX_ROW = 2**24  # characters; a plain text file may be longer
MAX_LITERAL = 2**20  # Python's own parser takes hundreds of bytes for each item of a list.
DECODER = json.JSONDecoder(parse_float=Number, strict=False)


@dataclass(eq=False, repr=False)
class Row(dict[str, Any]):
    """Its cells, by the plain names of their columns. It knows where it stands in its file."""

    file: str
    number: int  # from 1
    line: int | None = None

    @property
    def place(self) -> str:
        line = f" (line {self.line})" if self.line not in (None, self.number) else ""
        return f"{self.file}, row {self.number}{line}"


@contextmanager
def naming(row: Row) -> Iterator[None]:
    """Whatever is wrong inside this block is wrong with `row`, and the error says so."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{row.place}: it is {TOO_DEEP}") from None
    except InputError as error:
        raise InputError(f"{row.place}: {error}") from None


def column(name: object) -> str:
    return str(name).strip().lower()


def listed(names: Iterable[Any]) -> str:
    """Names for a message. A file with no header can have very many, and very long ones."""
    return shorten(str([str(name)[:80] for name in names]), 1000)


def parse_cell(cell: Any) -> Any:
    """The list or object that a cell spells as JSON, or as pandas writes it. Or else the cell."""
    if isinstance(cell, bytes):
        cell = as_text(cell)
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        value = DECODER.decode(cell)
    except ValueError:
        value = parse_literal(cell)
    check_json(value, cell)
    return value


def parse_literal(cell: str) -> Any:
    if len(cell) > MAX_LITERAL:
        raise InputError(
            f"a cell of over {MAX_LITERAL:,} characters is not JSON. Store it as JSON."
        )
    # NumPy, which `datasets` goes through, writes a new line between items and no comma.
    source = re.sub(r"\}\n +\{", "}, {", cell.strip())
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(source)  # This reads values, and runs nothing.
        return json.loads(json.dumps(literal))  # Tuples become lists, and a set is refused.
    return cell
