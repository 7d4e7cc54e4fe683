"""What each dialect calls each part of a conversation.

All names are in lower case, as a row's are once it is read.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from minilora.data.rows import RowTemplate, Templates, column
from minilora.system.disk import Json

# fmt: off
# The columns of a row.
CHATS = ("messages", "conversations")
# These are everyday words too, so they count only when they hold a list.
OTHER_CHATS = ("conversation", "contents", "dialog", "dialogue", "chat", "turns")
ALL_CHATS = CHATS + OTHER_CHATS
PROMPTS = ("instruction", "prompt", "question", "human", "user")
EXTRAS = ("input", "context")
ANSWERS = ("output", "response", "completion", "answer", "assistant")
LABELS = ("label", "category", "class", "intent", "sentiment")  # the answer to a `text`
SYSTEMS = ("system", "system_prompt", "system_instruction", "systeminstruction")
TOOLS = ("tools", "functions", "toolconfig")
SPLITS = ("split", "data_split", "subset", "set", "partition", "fold")  # as in "train" or "test"
# The two sides of a preference: `chosen` and `rejected`, or such as `preferred_output`.
KIND = "(response|answer|output|completion|message|conversation|text)s?"
SIDES = [
    re.compile(f"({KIND}.)?({words})(.{KIND})?")
    for words in ("chosen|preferred|accepted", "rejected|(non|not|dis|un).?preferred")
]

# The fields of a turn.
SPEAKERS = ("role", "from", "speaker")
CONTENTS = ("content", "value", "parts", "text")
CALLS = ("tool_calls", "function_call")
ARGUMENTS = ("arguments", "args", "input", "parameters")
CALL_IDS = ("id", "tool_call_id", "tool_use_id", "tooluseid")
SCHEMAS = ("parameters", "input_schema", "inputschema")
# A pair is two turns in one object.
ASKERS = (*PROMPTS, "input")
ANSWERERS = (*ANSWERS, "gpt", "bot")

# These stand in a row or in a turn.
REASONING = (
    "reasoning_content", "reasoning", "thinking", "thought", "rationale", "chain_of_thought", "cot",
    "complex_cot",
)
MARKS = ("weight", "loss_weight", "train", "loss", "kto_tag")  # 0 or false: not to be trained

ROLES = {
    "system": "system", "developer": "system",
    "user": "user", "human": "user",
    "assistant": "assistant", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant",
    "model": "assistant",
    "function_call": "call", "tool_call": "call",  # an assistant's turn whose text is the call
    "tool": "tool", "function": "tool", "ipython": "tool", "observation": "tool",
    "function_response": "tool", "tool_response": "tool",
}
# The kinds of part that a turn's content may be a list of. A part names its kind as its `type`,
# or has one key of that name.
PARTS = {
    "text": "text", "input_text": "text", "output_text": "text",
    "thinking": "reasoning", "reasoning": "reasoning", "reasoningcontent": "reasoning",
    "tool_use": "call", "tooluse": "call", "functioncall": "call", "function_call": "call",
    "tool_call": "call",
    "tool_result": "result", "toolresult": "result", "tool_response": "result",
    "functionresponse": "result", "function_response": "result",
}
# fmt: on

# An unused column is known by the last word of its name. These only say where a row comes from.
ABOUT_THE_ROW = re.compile(
    r"""(.*[^a-z])?
    ( (q|u|uu|gu|p)?id | idx | index | key | hash | sha | no | num | number | row | line | unnamed
    | source | origin | dataset | corpus | dump | url | link | file | filename | path | page
    | title | author | annotator | model | generator | licen[cs]e | version | meta | metadata
    | date | time | timestamp | year | at | created | updated | score | count | length
    | split | subset | set | partition | fold
    )s?[^a-z]* | [^a-z]* | lang | language | __index_level_0__ | parallel_tool_calls | tool_choice
    """,
    re.VERBOSE,
)
# These hold a further answer or a class. Beside a plain text, that may be the very thing to learn.
ABOUT_THE_ANSWER = re.compile(
    r"""(.*[^a-z])?
    ( output | response | completion | answer | assistant | reply | solution | translation | summary
    | label | labels | category | class | intent | sentiment | target | targets | outputs | tgt
    | ref | reference | chosen | preferred | expected | gold | pair
    | rejected | wrong | incorrect | bad | negative | distractor
    | topic | subject | domain | tag | type | kind | level | difficulty | rating | quality
    | note | comment | remark
    )s?([^a-z]+[a-z]?)? | (response|output|completion|chosen|rejected)[^a-z].*
    """,
    re.VERBOSE,
)
CHOICES = re.compile(r".*(option|choice|ending|candidate).*|(op|ans|answer)?[^a-z]?[a-e]")

USE_TEMPLATES = (
    "To choose the columns yourself, name them as in --prompt-template '{a}\\n{b}' "
    "--response-template '{c}', and keep a chat model's format with --chat-template model."
)


@dataclass(frozen=True)
class Shape:
    """Where each part of a row comes from: a column, or a template over several."""

    prompt: str | RowTemplate | None = None
    answer: str | RowTemplate | None = None
    text: str | RowTemplate | None = None
    chat: str | None = None
    has_turns: bool = False  # whether a prompt and an answer come as turns, or after some

    @cached_property
    def origins(self) -> list[str | RowTemplate]:
        return list(filter(None, (self.chat, self.prompt, self.answer, self.text)))

    @cached_property
    def columns(self) -> list[str]:
        return [name for origin in self.origins for name in columns_of(origin)]

    @cached_property
    def optional(self) -> list[str]:
        """The other columns that are read if they are there."""
        names: tuple[str, ...] = MARKS
        if self.text:
            return list(names)
        names += SYSTEMS
        if not isinstance(self.prompt, RowTemplate):
            names += TOOLS
        if isinstance(self.prompt, str):
            names += (*EXTRAS, "history")
        if isinstance(self.answer, str):
            names += REASONING
        return [name for name in names if name == "system" or name not in self.columns]

    @cached_property
    def literal(self) -> bool:
        """Is the row its own format, which a model with no chat template takes as it is?"""
        is_completion = self.columns in (["prompt", "completion"], ["prompt"])
        return bool(self.text) or (is_completion and not self.has_turns)


def columns_of(origin: str | RowTemplate) -> list[str]:
    return origin.columns if isinstance(origin, RowTemplate) else [origin]


def first_of(names: Iterable[str], fields: Json) -> str:
    """The first of these names that is among the fields. It is empty if none is."""
    return next(filter(fields.__contains__, names), "")


def sides_of(columns: Collection[str]) -> list[str]:
    """The names of the chosen answer and the rejected one, or nothing if either is missing."""
    found = [sorted(filter(side.fullmatch, columns), key=len) for side in SIDES]
    return [names[0] for names in found] if all(found) else []


def fields_of(value: Any) -> Json:
    """An object's fields under their plain names. A null is as good as none."""
    if not isinstance(value, dict):
        return {}
    return {column(key): item for key, item in value.items() if item is not None}


def role_of(value: Any) -> str | None:
    fields = fields_of(value)
    return ROLES.get(column(fields.get(first_of(SPEAKERS, fields))))


def is_turn(value: Any) -> bool:
    return bool(role_of(value) and first_of(CONTENTS + CALLS, fields_of(value)))


def are_turns(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_turn(value[0])


def detect(columns: Json, templates: Templates, answers: bool) -> Shape | None:
    """Structured columns beat a `text` column beside them. `answers` is off for generation.

    Under a table's header the cells are not known yet, and are all None.
    """
    has_pair_template = templates.prompt or templates.response
    prompt = templates.prompt or first_of(PROMPTS, columns)
    answer = templates.response if templates.response and answers else first_of(ANSWERS, columns)
    lists = {name: cell for name, cell in columns.items() if isinstance(cell, list | None)}
    chat = first_of(CHATS, columns)
    if not chat and not (prompt and answer):
        chat = first_of(OTHER_CHATS, lists)

    if templates.text:
        shape = Shape(text=templates.text)
    elif chat and not has_pair_template:
        turns = lists.get(chat)
        is_unanswered = turns and role_of(turns[-1]) in ("user", "tool")
        shape = Shape(chat=chat, answer=answer if is_unanswered else None)
    elif prompt and (answer or not answers):
        cells = [columns.get(origin) for origin in (prompt, answer) if isinstance(origin, str)]
        shape = Shape(prompt, answer, has_turns="history" in columns or any(map(are_turns, cells)))
    elif not has_pair_template:
        label = first_of(LABELS, columns)
        shape = Shape("text", label) if label else Shape(text="text")
    else:
        return None
    # A template's first column must be there. Later ones may be optional, like Alpaca's input.
    needed = [columns_of(origin)[0] for origin in shape.origins]
    return shape if all(name in columns for name in needed) else None
