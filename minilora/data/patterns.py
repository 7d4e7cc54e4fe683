"""The {column} patterns of --prompt-template, --response-template and --text-template."""

import json
import re
from collections.abc import Callable
from string import Formatter
from typing import Any

from minilora.data.rows import Number, Row, column
from minilora.messages import InputError

ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}


def as_text(value: Any) -> str:
    """A cell as text. Null, missing and a data frame's NaN are all empty."""
    if value is None or value != value:
        return ""
    if isinstance(value, Number):
        return value.text
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Pattern:
    """Literal text and fields. `{a[0][b]}` reaches inside a column; `{{` is a brace."""

    def __init__(self, text: str, option: str) -> None:
        self.parts: list[tuple[str, list[str]]] = []  # a literal, then the keys of a field
        text = re.sub(r"\\([nt\\])", lambda found: ESCAPES[found[1]], text)
        try:
            for literal, field, spec, conversion in Formatter().parse(text):
                if field is not None and (
                    spec or conversion or not re.fullmatch(r'[^\[\]"]+(\[[^\[\]]+\])*', field)
                ):
                    raise ValueError(f"{{{field}...}} is not a column")
                self.parts.append((literal, re.findall(r"[^\[\]]+", field or "")))
        except ValueError as error:
            raise InputError(
                f"{option}: {error}. Write {{column}} for a cell, and {{{{ or }}}} for a brace."
            ) from None
        self.columns = list(dict.fromkeys(column(keys[0]) for _, keys in self.parts if keys))
        if not self.columns:
            raise InputError(f"{option} names no column, so all rows are alike. Add a {{column}}.")

    def cells(self, row: Row) -> list[str]:
        return [as_text(look_up(row, keys)) if keys else "" for _, keys in self.parts]

    def fill(self, cells: list[str], escape: Callable[[str], str] = str) -> str:
        return "".join(
            part[0] + escape(cell) for part, cell in zip(self.parts, cells, strict=False)
        )

    def around(self) -> list[str]:
        """The text on each side of the first field, where a bare prompt goes. Others are empty."""
        first, pieces = next(keys for _, keys in self.parts if keys), [""]
        for literal, keys in self.parts:
            pieces[-1] += literal
            if keys == first:
                pieces.append("")
        return pieces


def look_up(row: Row, keys: list[str]) -> Any:
    value = row.columns.get(column(keys[0]))
    for key in keys[1:]:
        if isinstance(value, list) and re.fullmatch(r"-?\d+", key):
            value = value[int(key)] if -len(value) <= int(key) < len(value) else None
        elif isinstance(value, dict) and (key in value or row.number > 1):
            value = value.get(key)
        elif value is not None:  # in the first row, an absent key is more likely a misspelling
            found = f"the keys {list(value)}" if isinstance(value, dict) else as_text(value)[:40]
            raise row.error(f"{keys[0]} has no [{key}]: it holds {found}. Mend the template.")
    return value
