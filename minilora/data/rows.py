"""A row of a file, the values that its cells spell, and the {column} templates that quote them."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from string import Formatter
from textwrap import shorten
from typing import Any, NamedTuple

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


ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
FIELD = re.compile(r'[^\[\]"]+(\[[^\[\]]+\])*')  # a column, and any number of [keys]


def unescape(text: str) -> str:
    """A shell makes it hard to type a new line or a tab, so flags take \\n and \\t."""
    return re.sub(r"\\([nt\\])", lambda found: ESCAPES[found[1]], text)


class RowTemplate:
    """Literal text and fields. `{a[0][b]}` reaches inside a column, and `{{` is a brace."""

    def __init__(self, text: str) -> None:
        # Each is a literal text, and the field that follows it: a column, then keys inside it.
        self.segments: list[tuple[str, list[str]]] = []
        try:
            for literal, field, spec, conversion in Formatter().parse(unescape(text)):
                if field is not None and (spec or conversion or not FIELD.fullmatch(field)):
                    raise ValueError(f"{{{field}...}} is not a column")
                self.segments.append((literal, re.findall(r"[^\[\]]+", field or "")))
        except ValueError as error:
            raise InputError(
                f"The template {text!r}: {error}. Write {{column}} for a cell, and {{{{ or }}}} "
                "for a brace."
            ) from None
        self.columns = list(dict.fromkeys(column(keys[0]) for _, keys in self.segments if keys))
        if not self.columns:
            raise InputError(f"The template {text!r} names no column. Add a {{column}}.")

    def cells(self, row: Row) -> list[str]:
        return [as_text(cell_at(row, keys)) if keys else "" for _, keys in self.segments]

    def fill(self, row: Row, escape: Callable[[str], str]) -> str:
        """Empty if all its cells are. Only they are escaped: the rest may spell special tokens."""
        cells = self.cells(row)
        pairs = zip(self.segments, map(escape, cells), strict=True)
        text = "".join(literal + cell for (literal, _), cell in pairs)
        return text if "".join(cells).strip() else ""

    def start(self, row: Row) -> str:
        """For generation, the text up to the first field that the row has no column for."""
        text = ""
        for (literal, keys), cell in zip(self.segments, self.cells(row), strict=True):
            text += literal + cell
            if keys and column(keys[0]) not in row:
                break
        return text

    def around_first_field(self) -> list[str]:
        """The text on each side of the first field, where a bare prompt goes. Others are empty."""
        first = next(keys for _, keys in self.segments if keys)
        pieces = [""]
        for literal, keys in self.segments:
            pieces[-1] += literal
            if keys == first:
                pieces.append("")
        return pieces


class Templates(NamedTuple):
    prompt: RowTemplate | None
    response: RowTemplate | None
    text: RowTemplate | None


def cell_at(row: Row, keys: list[str]) -> Any:
    value = row.get(column(keys[0]))
    for key in keys[1:]:
        if isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", key):
            index = int(key)
            value = value[index] if -len(value) <= index < len(value) else None
        elif isinstance(value, dict) and (key in value or row.number > 1):
            value = value.get(key)
        elif value is not None:  # In the first row, an absent key is more likely a misspelling.
            raise InputError(f"what {keys[0]} holds has no [{key}]. Fix the template.")
    return value
