"""The one check on every chat: what the user wrote is in the text that the template made of it."""

import json
from collections.abc import Iterator
from typing import Any

from minilora.data.conversation import Conversation, Events, Turn
from minilora.data.messages import Manner
from minilora.data.values import as_text
from minilora.errors import InputError

USE_TOOLS = "Add --chat-template tools, which has one."
SHORTEST_TELLING = 8  # characters
LINKS = ("content", "name", "tool_call_id")  # the fields that we may have set ourselves


def check_places(chat: Conversation, manner: Manner, source: str, events: Events) -> None:
    """What can be seen before rendering: all that this template has no place for."""
    for turn in chat.turns:
        if turn.calls and not manner.has_calls:
            raise InputError(
                f"it has tool calls, and this chat template has no place for them. {USE_TOOLS}"
            )
        for name in turn.extras:
            is_link = name in LINKS and (turn.role == "tool" or name == "content")
            if not is_link and not mentions(source, name):
                events.append(f"with the field {name[:80]!r} in a turn, which is not used")
    if chat.tools and not manner.has_tools:
        raise InputError(f"it has tools, and this chat template has no place for them. {USE_TOOLS}")


def mentions(source: str, name: str) -> bool:
    return any(f"{before}{name}" in source for before in (".", "'", '"'))


def check_answer(turn: Turn, answer: str, source: str, events: Events) -> None:
    """The reasoning, the text and each call's name and arguments must be in `answer`, once."""
    for text in (turn.reasoning, turn.text):
        if is_repeated(text.strip(), answer, turn, source):
            raise InputError(
                f"this chat template writes {text.strip()[:60]!r} twice. Give another template."
            )
    if turn.reasoning and not holds(answer, turn.reasoning, events):
        raise left_out("an answer's reasoning", turn.reasoning)
    if not holds(answer, turn.text, events):
        raise left_out("the text beside a tool call" if turn.calls else "an answer", turn.text)
    names = [call.name for call in turn.calls]
    for call in turn.calls:
        if answer.count(call.name) < names.count(call.name):
            raise left_out("one of several tool calls in a turn", call.name)
        for leaf in leaves(call.arguments):
            if not holds_value(answer, leaf, events):
                raise left_out(f"an argument of the call to {call.name!r}", as_text(leaf))


def is_repeated(text: str, answer: str, turn: Turn, source: str) -> bool:
    """A short text, or one that the template itself has, may be there twice by chance."""
    if len(text) < SHORTEST_TELLING or answer.count(text) < 2 or text in source:
        return False
    if any(text in call.name or text in as_text(call.arguments) for call in turn.calls):
        return False
    return answer.count(text) > turn.reasoning.count(text) + turn.text.count(text)


def check_prompt(turns: list[Turn], prompt: str) -> None:
    for turn in turns:
        if turn.role != "assistant" and not holds(prompt, turn.text, []):
            what = "a tool's result" if turn.role == "tool" else f"a {turn.role} turn"
            raise left_out(what, turn.text)


def left_out(what: str, text: str) -> InputError:
    return InputError(
        f"this chat template has no place for {what} ({text.strip()[:60]!r}). {USE_TOOLS}"
    )


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def holds_value(rendered: str, value: Any, events: Events) -> bool:
    """Templates write values as JSON does, as Python does, or bare."""
    if value is None or isinstance(value, bool):
        return str(value) in rendered or json.dumps(value) in rendered
    return holds(rendered, as_text(value), events)


def holds(rendered: str, text: str, events: Events) -> bool:
    text = text.strip()
    if text in rendered:
        return True
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    if any(spelling[1:-1] in rendered for spelling in quoted):
        return True
    if "".join(text.split()) in "".join(rendered.split()):
        events.append("with white space that the chat template changes")
        return True
    return False
