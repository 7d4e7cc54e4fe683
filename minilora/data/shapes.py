"""Rows -> conversations or plain texts, by the columns that they have or by the templates."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from minilora.config import TEMPLATES, Config, flag
from minilora.data.patterns import Pattern, as_text
from minilora.data.rows import Row, column
from minilora.disk import Json
from minilora.messages import InputError, nearest

PROMPTS, EXTRAS = ("instruction", "prompt", "question"), ("input", "context")
ANSWERS, CHATS = ("output", "response", "completion", "answer"), ("messages", "conversations")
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
    """Where each part of a row comes from: a column, or a pattern over several."""

    prompt: str | Pattern | None = None
    answer: str | Pattern | None = None
    text: str | Pattern | None = None
    chat: str | None = None

    @property
    def parts(self) -> list[str | Pattern]:
        return [part for part in (self.prompt, self.answer, self.text, self.chat) if part]

    @property
    def columns(self) -> list[str]:
        return [c for p in self.parts for c in (p.columns if isinstance(p, Pattern) else [p])]

    @property
    def optional(self) -> tuple[str, ...]:
        if self.chat:
            return "system", "tools"
        extras = EXTRAS if isinstance(self.prompt, str) else ()
        return () if self.text else ("system", *extras)

    @property
    def name(self) -> str:
        if any(isinstance(part, Pattern) for part in self.parts):
            return "templates"
        return KNOWN.get(tuple(self.columns), "/".join(self.columns))

    @property
    def literal(self) -> bool:
        """Is the row its own format, which a model with no chat template takes as it is?"""
        return bool(self.text) or self.columns in (["prompt", "completion"], ["prompt"])


def patterns(config: Config) -> list[Pattern | None]:
    if config.text_template and (config.prompt_template or config.response_template):
        raise InputError("--text-template is the whole row. Drop it, or the other templates.")
    texts = {flag(name): getattr(config, name) for name in TEMPLATES}
    return [Pattern(text, name) if text else None for name, text in texts.items()]


def detect(columns: Iterable[str], given: list[Pattern | None], answers: bool) -> Shape | None:
    """Structured columns beat a `text` column beside them. `answers` is off for generation."""
    have, (prompt, answer, text) = set(columns), given

    def first(names: tuple[str, ...]) -> str | None:
        return next((name for name in names if name in have), None)

    pair = Shape(prompt or first(PROMPTS), (answer if answers else None) or first(ANSWERS))
    if text:
        shape = Shape(text=text)
    elif first(CHATS) and not (prompt or answer):
        shape = Shape(chat=first(CHATS))
    elif pair.prompt and (pair.answer or not answers):
        shape = pair
    elif not (prompt or answer):
        shape = Shape(text="text")
    else:
        return None
    # A pattern's first column must be there. Later ones may be optional, like Alpaca's input.
    needed = [part.columns[0] if isinstance(part, Pattern) else part for part in shape.parts]
    return shape if have.issuperset(needed) else None


def unknown_shape(row: Row, given: list[Pattern | None]) -> InputError:
    found = list(row.columns)
    wanted = [name for pattern in given if pattern for name in pattern.columns]
    if missing := [name for name in wanted if name not in found and found]:
        return row.error(
            f"the template needs the column {missing[0]!r}, and the columns are {found}. "
            f"Did you mean {{{nearest(missing[0], found)}}}?"
        )
    fields = [field for name in found for field in leaves(name, row.columns[name])] or ["column"]
    fields = [field for field in fields if field not in ("id", "index", "idx")] or fields
    prompt = next((field for field in fields if field in PROMPTS), fields[0])
    answer = next((f for f in fields if f.rstrip("]").endswith(ANSWERS)), fields[-1])
    extras = [f for f in fields if f.rstrip("]").endswith(EXTRAS) and f not in (prompt, answer)]
    pattern = "".join(f"{{{field}}}\\n" for field in [prompt, *extras])
    flags = f"--prompt-template '{pattern}' --response-template '{{{answer}}}'"
    if len(fields) == 1:
        flags = f"--text-template '{{{prompt}}}'"
    return row.error(
        f"the columns {found} are no known shape. Say how to read them, as in:\n  {flags}"
    )


def leaves(field: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        return [leaf for key in value for leaf in leaves(f"{field}[{key}]", value[key])]
    return leaves(f"{field}[0]", value[0]) if isinstance(value, list) and value else [field]


def cell(row: Row, name: str) -> str:
    if isinstance(value := row.columns.get(name), dict | list):
        raise row.error(
            f"{name!r} holds a {'list' if isinstance(value, list) else 'JSON object'}, not text "
            f"(the columns are {list(row.columns)}). Store it as a string, or put {{{name}}} in "
            "a template such as --response-template to train on its JSON."
        )
    return as_text(value)


def part_text(row: Row, part: str | Pattern | None, escape: Escape) -> str:
    """Empty if all its cells are. Only cells are escaped: a pattern may spell special tokens."""
    if isinstance(part, Pattern):
        cells = part.cells(row)
        return part.fill(cells, escape) if "".join(cells).strip() else ""
    return escape(cell(row, part)) if part else ""


def read_row(row: Row, shape: Shape, escape: Escape) -> Conversation | str:
    """Inside a turn, the spelling of a special token is escaped, so no turn can forge another."""
    if shape.text:
        return part_text(row, shape.text, str)
    if shape.chat:
        turns, tools = (structured(row, name) for name in (shape.chat, "tools"))
        if len(turns) > MAX_TURNS:
            raise row.error(f"more than {MAX_TURNS:,} turns. Split the conversation.")
        messages = [message(row, turn, escape) for turn in turns]
        chat = Conversation(messages, escaped(tools, escape) or None)
    else:
        prompt = part_text(row, shape.prompt, escape)
        for extra in EXTRAS if isinstance(shape.prompt, str) else ():
            if (text := escape(cell(row, extra))).strip():
                prompt = f"{prompt}\n\n{text}" if prompt else text
        if row.columns.get("history"):
            raise row.error("earlier turns in `history` are not read. Write the row as `messages`.")
        turns = [("user", prompt), ("assistant", part_text(row, shape.answer, escape))]
        chat = Conversation([{"role": role, "content": text} for role, text in turns])
    system = cell(row, "system")
    return chat.with_system(escape(system)) if system.strip() else chat


def read_prompt(row: Row, shape: Shape, escape: Escape) -> Conversation | str:
    """A row without its last answer, for generation."""
    if isinstance(shape.text, Pattern):  # as far as the row's columns reach
        parts = shape.text.parts
        known = [*takewhile(lambda part: not part[1] or column(part[1][0]) in row.columns, parts)]
        rest = parts[len(known)][0] if len(known) < len(parts) else ""
        return shape.text.fill(shape.text.cells(row)[: len(known)]) + rest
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
    keys = {k.strip().lower(): v for k, v in turn.items()} if isinstance(turn, dict) else {}
    speaker = keys.pop("role", None) or keys.pop("from", None)
    if not speaker or not keys.keys() & {"content", "value", "tool_calls"}:
        found = f"the keys {list(turn)}" if keys else "no keys"
        raise row.error(f'a turn has {found}. Write each as {{"role": ..., "content": ...}}.')
    if (role := ROLES.get(str(speaker).strip().lower())) is None:
        raise row.error(f"the role {speaker!r} is unknown. Use system, user, assistant or tool.")
    if keys.get("function_call"):
        raise row.error("`function_call` is not read. Write it as `tool_calls`.")
    content = keys.pop("content", keys.pop("value", None))
    pieces = content if isinstance(content, list) else [content]
    pieces = [p.get("text", p) if isinstance(p, dict) else p for p in pieces]
    if any(isinstance(piece, dict | list) for piece in pieces):
        raise row.error(f"a {role} turn holds something other than text. Keep only text parts.")
    rest = {key: value for key, value in keys.items() if value not in (None, [])}
    return escaped(rest | {"role": role, "content": "".join(map(as_text, pieces))}, escape)
