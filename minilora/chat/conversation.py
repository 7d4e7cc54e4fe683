"""The one form of a chat, and the JSON values in it as the text that is trained.

Every dialect is read into this form, and every template is written from it.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minilora.errors import InputError
from minilora.system.disk import Json

Escape = Callable[[str], str]  # makes the spelling of a special token plain text
Remarks = list[str]  # what the user is to be told of a row, such as that it was cut

# While JSON is written, a Number is a string between these marks, which then lose their quotes.
QUOTED_NUMBER = re.compile(r'"(?:\ufdd3|\\ufdd3)([-+.\w]+)(?:\ufdd3|\\ufdd3)"')


class ToolCall(NamedTuple):
    name: str
    arguments: Json
    id: str = ""


@dataclass(slots=True)
class Turn:
    role: str  # system, user, assistant or tool
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    is_context: bool = False  # It belongs to the prompt, even if the assistant said it.
    is_excluded: bool = False  # The user marked it as not to be trained.
    extras: Json = field(default_factory=dict)  # other fields, which a template may use

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and bool(self.text.strip() or self.reasoning or self.calls)

    def escape(self, escape: Escape) -> None:
        self.text = escape(self.text)
        self.reasoning = escape(self.reasoning)
        if self.calls or self.extras:
            self.calls = tuple(map(ToolCall._make, map_leaves(self.calls, str, escape)))
            self.extras = map_leaves(self.extras, str, escape)


@dataclass(slots=True)
class Conversation:
    turns: list[Turn]
    tools: list[Json] | None = None  # each as OpenAI writes it

    @property
    def system(self) -> str:
        return self.turns[0].text if self.turns and self.turns[0].role == "system" else ""

    def with_system(self, text: str) -> "Conversation":
        """A system turn of its own wins."""
        if not text or any(turn.role == "system" for turn in self.turns):
            return self
        return Conversation([Turn("system", text), *self.turns], self.tools)


@dataclass
class Shared:
    """What all of a run's chats had in common, and so what a new prompt needs around it."""

    system: str = ""
    tools: list[Json] | None = None
    thinking: bool = False  # whether any answer had reasoning

    def after(self, earlier: "Shared") -> "Shared":
        """Rows that bring none of their own were trained with an earlier adapter's."""
        return Shared(
            self.system or earlier.system,
            self.tools or earlier.tools,
            self.thinking or earlier.thinking,
        )

    def narrowed(self, other: "Shared") -> "Shared":
        return Shared(
            self.system if self.system == other.system else "",
            self.tools if self.tools == other.tools else None,
            self.thinking or other.thinking,
        )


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
