"""Rows -> conversations or plain texts, by the columns that they have or by the templates."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from minilora.data.rows import Row, column
from minilora.data.templates import RowTemplate, Templates, as_text
from minilora.errors import InputError, nearest
from minilora.system.disk import Json

PROMPTS = ("instruction", "prompt", "question")
EXTRAS = ("input", "context")
ANSWERS = ("output", "response", "completion", "answer")
CHATS = ("messages", "conversations")
KNOWN = {
    ("instruction", "output"): "Alpaca",
    ("instruction", "response"): "Dolly",
    ("messages",): "OpenAI messages",
    ("conversations",): "ShareGPT",
    ("text",): "plain text",
}
ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant", "tool": "tool", "function": "tool", "ipython": "ipython",
}  # fmt: skip
MAX_TURNS = 1000
Escape = Callable[[str], str]


@dataclass
class Conversation:
    messages: list[Json]  # as chat templates take them
    tools: list[Any] | None = None

    def with_system(self, text: str) -> "Conversation":
        """A system turn of its own wins."""
        if not text or any(turn["role"] == "system" for turn in self.messages):
            return self
        return Conversation([{"role": "system", "content": text}, *self.messages], self.tools)


@dataclass(frozen=True)
class Shape:
    """Where each part of a row comes from: a column, or a template over several."""

    prompt: str | RowTemplate | None = None
    answer: str | RowTemplate | None = None
    text: str | RowTemplate | None = None
    chat: str | None = None

    @property
    def origins(self) -> list[str | RowTemplate]:
        return [origin for origin in (self.prompt, self.answer, self.text, self.chat) if origin]

    @property
    def columns(self) -> list[str]:
        return [name for origin in self.origins for name in columns_of(origin)]

    @property
    def optional(self) -> tuple[str, ...]:
        if self.chat:
            return ("system", "tools")
        if self.text:
            return ()
        if isinstance(self.prompt, str):
            return ("system", *EXTRAS)
        return ("system",)

    @property
    def name(self) -> str:
        if any(isinstance(origin, RowTemplate) for origin in self.origins):
            return "templates"
        return KNOWN.get(tuple(self.columns), "/".join(self.columns))

    @property
    def literal(self) -> bool:
        """Is the row its own format, which a model with no chat template takes as it is?"""
        return bool(self.text) or self.columns in (["prompt", "completion"], ["prompt"])


def columns_of(origin: str | RowTemplate) -> list[str]:
    return origin.columns if isinstance(origin, RowTemplate) else [origin]


def detect(columns: Iterable[str], templates: Templates, answers: bool) -> Shape | None:
    """Structured columns beat a `text` column beside them. `answers` is off for generation."""
    present = set(columns)

    def first(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in present), None)

    has_pair_template = templates.prompt or templates.response
    prompt = templates.prompt or first(PROMPTS)
    answer = templates.response if templates.response and answers else first(ANSWERS)
    if templates.text:
        shape = Shape(text=templates.text)
    elif first(CHATS) and not has_pair_template:
        shape = Shape(chat=first(CHATS))
    elif prompt and (answer or not answers):
        shape = Shape(prompt, answer)
    elif not has_pair_template:
        shape = Shape(text="text")
    else:
        return None
    # A template's first column must be there. Later ones may be optional, like Alpaca's input.
    needed = [columns_of(origin)[0] for origin in shape.origins]
    return shape if present.issuperset(needed) else None


def unknown_shape(row: Row, templates: Templates) -> InputError:
    found = list(row.columns)
    wanted = [name for template in templates if template for name in template.columns]
    missing = [name for name in wanted if name not in found]
    if missing and found:
        return row.error(
            f"the template needs the column {missing[0]!r}, and the columns are {found}. "
            f"Did you mean {{{nearest(missing[0], found)}}}?"
        )
    return row.error(
        f"the columns {found} are no known shape. Say how to read them, as in:\n"
        f"  {suggested_templates(row)}"
    )


def suggested_templates(row: Row) -> str:
    fields = [field for name, value in row.columns.items() for field in leaves(name, value)]
    fields = [field for field in fields if field not in ("id", "index", "idx")] or fields
    fields = fields or ["column"]
    prompt = next((field for field in fields if field in PROMPTS), fields[0])
    if len(fields) == 1:
        return f"--text-template '{{{prompt}}}'"
    answer = next((field for field in fields if field.rstrip("]").endswith(ANSWERS)), fields[-1])
    others = [field for field in fields if field not in (prompt, answer)]
    extras = [field for field in others if field.rstrip("]").endswith(EXTRAS)]
    template = "".join(f"{{{field}}}\\n" for field in [prompt, *extras])
    return f"--prompt-template '{template}' --response-template '{{{answer}}}'"


def leaves(field: str, value: Any) -> list[str]:
    """The fields that reach each plain value inside `value`."""
    if isinstance(value, dict):
        return [leaf for key in value for leaf in leaves(f"{field}[{key}]", value[key])]
    if isinstance(value, list) and value:
        return leaves(f"{field}[0]", value[0])
    return [field]


def cell(row: Row, name: str) -> str:
    value = row.columns.get(name)
    if isinstance(value, dict | list):
        raise row.error(
            f"{name!r} holds a {'list' if isinstance(value, list) else 'JSON object'}, not text "
            f"(the columns are {list(row.columns)}). Store it as a string, or put {{{name}}} in "
            "a template such as --response-template to train on its JSON."
        )
    return as_text(value)


def text_from(row: Row, origin: str | RowTemplate | None, escape: Escape) -> str:
    """Empty if all its cells are. Only cells are escaped: a template may spell special tokens."""
    if origin is None:
        return ""
    if isinstance(origin, str):
        return escape(cell(row, origin))
    cells = origin.cells(row)
    return origin.fill(cells, escape) if "".join(cells).strip() else ""


def read_row(row: Row, shape: Shape, escape: Escape) -> Conversation | str:
    """Inside a turn, the spelling of a special token is escaped, so no turn can forge another."""
    if shape.text:
        return text_from(row, shape.text, str)
    chat = read_chat(row, shape.chat, escape) if shape.chat else read_pair(row, shape, escape)
    system = cell(row, "system")
    return chat.with_system(escape(system)) if system.strip() else chat


def read_chat(row: Row, name: str, escape: Escape) -> Conversation:
    turns = structured(row, name)
    tools = structured(row, "tools")
    if len(turns) > MAX_TURNS:
        raise row.error(f"more than {MAX_TURNS:,} turns. Split the conversation.")
    messages = [message(row, turn, escape) for turn in turns]
    return Conversation(messages, escaped(tools, escape) or None)


def read_pair(row: Row, shape: Shape, escape: Escape) -> Conversation:
    prompt = text_from(row, shape.prompt, escape)
    if isinstance(shape.prompt, str):
        for name in EXTRAS:
            extra = escape(cell(row, name))
            if extra.strip():
                prompt = f"{prompt}\n\n{extra}" if prompt else extra
    if row.columns.get("history"):
        raise row.error("earlier turns in `history` are not read. Write the row as `messages`.")
    answer = text_from(row, shape.answer, escape)
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return Conversation(turns)


def read_prompt(row: Row, shape: Shape, escape: Escape) -> Conversation | str:
    """A row without its last answer, for generation."""
    if isinstance(shape.text, RowTemplate):
        # The text goes up to the first field that the row has no column for.
        cells = shape.text.cells(row)
        for index, (literal, keys) in enumerate(shape.text.segments):
            if keys and column(keys[0]) not in row.columns:
                return shape.text.fill(cells[:index]) + literal
        return shape.text.fill(cells)
    content = read_row(row, replace(shape, answer=None), escape)
    if isinstance(content, Conversation):
        while content.messages and content.messages[-1]["role"] == "assistant":
            content.messages.pop()
        if not content.messages:
            raise row.error("there is no turn to answer. Add a user turn.")
    return content


def structured(row: Row, name: str) -> list[Any]:
    value: Any = row.columns.get(name) or []
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)  # a table holds it as JSON text
    if not isinstance(value, list):
        raise row.error(f"{name!r} is not a list. Write it as [{{...}}, {{...}}].")
    return value


def escaped(value: Any, escape: Escape) -> Any:
    if isinstance(value, dict):
        return {escape(key): escaped(item, escape) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item, escape) for item in value]
    return escape(value) if isinstance(value, str) else value


def message(row: Row, turn: Any, escape: Escape) -> Json:
    fields = {}
    if isinstance(turn, dict):
        fields = {column(key): value for key, value in turn.items()}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not speaker or not fields.keys() & {"content", "value", "tool_calls"}:
        found = f"the keys {list(turn)}" if fields else "no keys"
        raise row.error(f'a turn has {found}. Write each as {{"role": ..., "content": ...}}.')
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise row.error(f"the role {speaker!r} is unknown. Use system, user, assistant or tool.")
    if fields.get("function_call"):
        raise row.error("`function_call` is not read. Write it as `tool_calls`.")

    content = fields.pop("content", fields.pop("value", None))
    text = ""
    for piece in content if isinstance(content, list) else [content]:
        if isinstance(piece, dict):
            piece = piece.get("text", piece)
        if isinstance(piece, dict | list):
            raise row.error(f"a {role} turn holds something other than text. Keep only text parts.")
        text += as_text(piece)
    others = {key: value for key, value in fields.items() if value not in (None, [])}
    return escaped(others | {"role": role, "content": text}, escape)
