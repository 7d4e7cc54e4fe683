"""The {column} templates of --prompt-template, --response-template and --text-template."""

import re
from collections.abc import Callable
from string import Formatter
from typing import Any, NamedTuple

from minilora.chat.conversation import as_text
from minilora.data.rows import Row, column
from minilora.errors import InputError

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
        return [as_text(look_up(row, keys)) if keys else "" for _, keys in self.segments]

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


def look_up(row: Row, keys: list[str]) -> Any:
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
