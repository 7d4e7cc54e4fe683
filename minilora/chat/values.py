"""A JSON value as the text that is trained."""

import json
import re
from collections.abc import Callable
from typing import Any

from minilora.errors import InputError

# While JSON is written, a Number is a string between these marks, which then lose their quotes.
QUOTED_NUMBER = re.compile(r'"(?:\ufdd3|\\ufdd3)([-+.\w]+)(?:\ufdd3|\\ufdd3)"')


class Number(float):
    """A JSON number that remembers its spelling, so that 1.50 is not trained as 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def as_text(value: Any) -> str:
    """Null, missing and a data frame's NaN are all empty."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value):
        return ""
    if isinstance(value, bool | list | dict):
        return to_json(value)
    if not isinstance(value, bytes):
        return str(value)
    try:
        return value.decode()  # Parquet files often hold their text in binary columns.
    except UnicodeDecodeError:
        raise InputError("a binary cell is not UTF-8 text. Store it as a string.") from None


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    marked = map_leaves(value, Number, "\ufdd3{!r}\ufdd3".format)
    text = json.dumps(marked, ensure_ascii=ensure_ascii, default=as_text, **options)
    return QUOTED_NUMBER.sub(r"\1", text)


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy of `value`, with `change` applied to each key and plain value of this `kind`."""
    if isinstance(value, dict):
        return dict(map_leaves(list(value.items()), kind, change))
    if isinstance(value, list | tuple):
        return [map_leaves(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value
