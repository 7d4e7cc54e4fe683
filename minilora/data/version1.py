"""How format version 1 read rows, so that a run or an adapter stored with it keeps its tokens.

Its faults are kept on purpose: a resumed run must see the data that it began on. A new run never
comes here. Rows that version 1 refused are read as they are today.
"""

import json
import os
from contextlib import suppress
from typing import Any

from minilora.data.conversation import Conversation, Escape, Turn, escaped
from minilora.data.dialects import CHATS, EXTRAS, ROLES, Shape, detect
from minilora.data.jinja import MARK, Render
from minilora.data.row import Row, column
from minilora.data.templates import Templates
from minilora.data.turns import check_count
from minilora.data.values import Number, as_text, map_leaves

COLUMNS = {
    *(*CHATS, "instruction", "prompt", "question", *EXTRAS, "system", "text"),
    *("output", "response", "completion", "answer"),
}
SPEAKERS = {
    **{name: role for name, role in ROLES.items() if role in ("system", "user", "assistant")},
    **{"tool": "tool", "function": "tool", "ipython": "ipython"},
}


def as_it_was_read(row: Row, templates: Templates, answers: bool) -> Row | None:
    """The row with only the columns that version 1 looked at, or None if it had no such shape."""
    known = COLUMNS | {name for template in templates if template for name in template.columns}
    if not row.columns.keys().isdisjoint(CHATS):
        known.add("tools")
    if row.columns.get("history"):
        known.add("history")
    columns = {name: cell for name, cell in row.columns.items() if name in known}
    if detect(columns, templates, answers) is None:
        return None
    for name, cell in columns.items():
        if isinstance(cell, bytes):
            columns[name] = str(cell)
        elif isinstance(cell, dict | list):
            columns[name] = map_leaves(cell, as_old_number)
    return row._replace(columns=columns)


class OldNumber(float):
    """It keeps its spelling when a template's field reaches it, but not inside an object's JSON."""

    text: str

    def __str__(self) -> str:
        return self.text


def as_old_number(value: Any) -> Any:
    if not isinstance(value, Number):
        return value
    number = OldNumber(value)
    number.text = value.text
    return number


def read_chat(row: Row, shape: Shape, escape: Escape) -> Conversation | None:
    """Each turn's other fields went to the template as they were, tool calls among them."""
    if shape.chat not in CHATS:
        return None
    items = as_list(row.columns.get(shape.chat))
    tools = as_list(row.columns.get("tools"))
    system = row.columns.get("system")
    if items is None or tools is None or isinstance(system, dict | list):
        return None
    check_count(items)
    turns = []
    for item in items:
        turn = read_turn(item)
        if turn is None:
            return None
        turn.escape(escape)
        turns.append(turn)
    chat = Conversation(turns, escaped(tools, escape) or None)
    return chat.with_system(escape(as_text(system))) if as_text(system).strip() else chat


def as_list(cell: Any) -> list[Any] | None:
    value: Any = cell or []
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)
    return value if isinstance(value, list) else None


def read_turn(item: Any) -> Turn | None:
    if not isinstance(item, dict):
        return None
    fields = {column(key): value for key, value in item.items()}
    role = SPEAKERS.get(column(fields.pop("role", None) or fields.pop("from", None)))
    if not role or fields.get("function_call"):
        return None
    if fields.keys().isdisjoint(("content", "value", "tool_calls")):
        return None
    content = fields.pop("content", fields.pop("value", None))
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text", part) if isinstance(part, dict) else part for part in parts]
    if any(isinstance(text, dict | list) for text in texts):
        return None
    extras = {key: value for key, value in fields.items() if value not in (None, [])}
    is_excluded = extras.get("weight") in (0, "0")
    return Turn(role, "".join(map(as_text, texts)), is_excluded=is_excluded, extras=extras)


def split_turn(render: Render, messages: list[Any], text: str) -> tuple[str, str]:
    """The prompt for the last of `messages`, and its answer. `text` is all of them, rendered."""
    earlier = messages[:-1]
    prompt = render(earlier, True) if earlier else None
    if prompt is not None and text.startswith(prompt):
        return prompt, text[len(prompt) :]
    before = render([*earlier, {"role": "assistant", "content": MARK}], False).partition(MARK)[0]
    before = os.path.commonprefix([before, text])
    if prompt is None:
        prompt = before
    if not prompt.endswith(" "):
        before = before.rstrip(" ")
    return prompt, text[len(before) :]
