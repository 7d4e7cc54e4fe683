"""The one check on every chat: what the user wrote is in the text that the template made of it."""

import json
from typing import Any

from minilora.chat.conversation import Remarks, Turn, as_text, map_leaves, to_json
from minilora.chat.messages import Style
from minilora.errors import InputError
from minilora.system.disk import Json

USE_TOOLS = "Add --chat-template tools, which has one."
SHORTEST_TELLING = 8  # characters


def check_places(
    turns: list[Turn], tools: list[Json] | None, style: Style, remarks: Remarks
) -> None:
    """What can be seen before rendering: all that this template has no place for."""
    for turn in turns:
        if turn.calls and not style.has_calls:
            raise InputError(
                f"it has tool calls, and this chat template has no place for them. {USE_TOOLS}"
            )
        for name in turn.extras:
            is_link = turn.role == "tool" and name in ("name", "tool_call_id")
            if not is_link and not any(mark + name in style.template.source for mark in ".'\""):
                remarks.append(f"with the field {name[:80]!r} in a turn, which is not used")
    if tools and not style.has_tools:
        raise InputError(f"it has tools, and this chat template has no place for them. {USE_TOOLS}")


def check_asked(turns: list[Turn], prompt: str) -> None:
    for turn in turns:
        if turn.role != "assistant" and not holds(prompt, turn.text, []):
            raise left_out(f"a {turn.role} turn", turn.text)


def check_answer(turn: Turn, answer: str, source: str, remarks: Remarks) -> None:
    """The reasoning, the text and each call's name and arguments must be in `answer`, once."""
    for text in (turn.reasoning.strip(), turn.text.strip()):
        if not holds(answer, text, remarks):
            raise left_out("an answer's text or reasoning", text)
        # A short text, or one that the template or a call has too, may be there twice by chance.
        if len(text) < SHORTEST_TELLING:
            continue
        is_repeated = answer.count(text) > turn.reasoning.count(text) + turn.text.count(text)
        if is_repeated and text not in source + to_json(turn.calls):
            raise InputError(f"this chat template writes {text[:60]!r} twice. Give another.")

    def check_argument(value: Any) -> None:
        # Templates write values as JSON does, as Python does, or bare.
        text = "null" if value is None else as_text(value)
        if str(value) not in answer and not holds(answer, text, remarks):
            raise left_out("an argument of a tool call", text)

    names = [call.name for call in turn.calls]
    for call in turn.calls:
        if answer.count(call.name) < names.count(call.name):
            raise left_out("one of several tool calls in a turn", call.name)
        map_leaves(call.arguments, object, check_argument)


def left_out(what: str, text: str) -> InputError:
    return InputError(f"this chat template has no place for {what} ({text[:60]!r}). {USE_TOOLS}")


def holds(rendered: str, text: str, remarks: Remarks) -> bool:
    text = text.strip()
    if text in rendered:
        return True
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    if any(spelling[1:-1] in rendered for spelling in quoted):
        return True
    remarks.append("with white space that the chat template changes")
    return "".join(text.split()) in "".join(rendered.split())
