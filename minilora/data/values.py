"""A cell's value as text, and a list that a table holds as text as a value."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from minilora.errors import InputError
from minilora.system.disk import ESCAPED_HALF, HALF, HALF_A_PAIR, MAX_DEPTH, depth

MAX_LITERAL = 2**20  # Python's own parser takes hundreds of bytes for each item of a list.
TOO_DEEP = f"nested more than {MAX_DEPTH} deep. Flatten it."
# While JSON is written, a Number is a string between these marks, which then lose their quotes.
QUOTED_NUMBER = re.compile(r'"(?:\ufdd3|\\ufdd3)([-+.\w]+)(?:\ufdd3|\\ufdd3)"')


class Number(float):
    """A JSON number that remembers its spelling, so that 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


DECODER = json.JSONDecoder(parse_float=Number, strict=False)


def as_text(value: Any) -> str:
    """A cell as text. Null, missing and a data frame's NaN are all empty."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, bool | list | dict):
        return to_json(value)
    return from_bytes(value)


def from_bytes(value: Any) -> str:
    """Parquet files often hold their text in binary columns."""
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InputError("a binary cell is not UTF-8 text. Store it as a string.") from None


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    marked = map_leaves(value, mark_number)
    text = json.dumps(marked, ensure_ascii=ensure_ascii, default=from_bytes, **options)
    return QUOTED_NUMBER.sub(r"\1", text)


def mark_number(value: Any) -> Any:
    return f"\ufdd3{value.text}\ufdd3" if isinstance(value, Number) else value


def plain_number(value: Any) -> Any:
    return float(value) if isinstance(value, Number) else value


def map_leaves(value: Any, change: Any) -> Any:
    """A copy of `value`, with `change` applied to each key and each plain value in it."""
    if isinstance(value, dict):
        return {change(key): map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_leaves(item, change) for item in value]
    return change(value)


def check_value(value: Any, source: str) -> None:
    """`source` is the text that it was read from, which shows quickly that most values are fine."""
    if source.count("[") + source.count("{") > MAX_DEPTH and depth(value) > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if ESCAPED_HALF.search(source) and HALF.search(to_json(value)):
        raise InputError(f"{HALF_A_PAIR}. Fix the row.")


def parse_cell(cell: Any) -> Any:
    """The list or object that a cell spells as JSON, or as pandas writes it. Or else the cell."""
    if isinstance(cell, bytes):
        cell = from_bytes(cell)
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        value = DECODER.decode(cell)
    except RecursionError:
        raise InputError(TOO_DEEP) from None
    except ValueError:
        return parse_literal(cell)
    check_value(value, cell)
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
        cell = json.loads(json.dumps(literal))  # Tuples become lists, and a set is refused.
    if not isinstance(cell, str):
        check_value(cell, source)
    return cell
