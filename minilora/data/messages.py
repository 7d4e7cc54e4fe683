"""Turns -> the messages that a chat template takes, in that template's manner."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from minilora.data.conversation import Call, Turn
from minilora.data.tokenizer import BREAK, broken
from minilora.data.values import to_json
from minilora.system.disk import Json


class Block(NamedTuple):
    """What a model writes around its reasoning."""

    opener: str
    closer: str
    gap: str  # between the block and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning}\n{self.closer}{self.gap}"


THINK = Block("<think>", "</think>", "\n\n")
BLOCKS = (THINK, Block("<|channel>thought", "<channel|>", ""), Block("[THINK]", "[/THINK]", ""))
# Reasoning goes in a field of the message, or else in one of these two ways.
INLINE = "inline"  # in its content
SPLICED = "spliced"  # into the rendered text, behind the back of a template that would delete it

# Data often leaves out the opener, which was the prompt's. After a space, a closer is just a word.
OPENER = f"<(?:{BREAK})?think>"
CLOSER = f"<(?:{BREAK})?/think>"
WRITTEN_THOUGHT = re.compile(rf"""(?:\s*{OPENER}(.*?)|(.*?[^ `'"(])){CLOSER}(.*)""", re.DOTALL)


@dataclass(frozen=True)
class Manner:
    parts: bool = False  # Content is a list of parts, and not a string.
    no_tools: list[Json] | None = None  # what stands for none
    block: Block | None = None
    reasoning: str | None = None  # where it goes, if there is any place for it
    switch: Json = field(default_factory=dict)  # the variables that turn thinking on
    has_tools: bool = False
    has_calls: bool = False
    arguments_as_string: bool = False
    null_content: bool = False  # A turn that only calls has None for its content, and not "".
    makes_ids: bool = True  # Calls that have no id get one, by which results find them.
    short_ids: bool = False  # Mistral's must be nine letters or digits.


def with_reasoning_apart(turn: Turn, manner: Manner) -> Turn:
    """An answer's own <think> block becomes its reasoning, which can go in the template's place."""
    text = turn.text
    reasoning = turn.reasoning
    extras = turn.extras
    found = WRITTEN_THOUGHT.fullmatch(text) if "/think>" in text else None
    if found:
        thought = (found[1] or found[2] or "").strip()
        text = found[3].lstrip()
        if manner.reasoning == INLINE and manner.block == THINK and not reasoning:
            as_written = re.sub(f"<{BREAK}(/?think>)", r"<\1", turn.text[: found.start(3)])
            extras = extras | {"content": as_written + hidden(found[3], THINK)}
        reasoning = "\n\n".join(dict.fromkeys(filter(None, [reasoning, thought])))
    if manner.block:
        text = hidden(text, manner.block)
        reasoning = hidden(reasoning, manner.block)
    return replace(turn, text=text, reasoning=reasoning, extras=extras)


def hidden(text: str, block: Block) -> str:
    """A template would cut an answer at a tag that it only mentions, so we keep that from it."""
    for tag in (block.opener, block.closer):
        text = text.replace(tag, broken(tag))
    return text


def write_messages(turns: list[Turn], manner: Manner) -> list[Json]:
    messages = []
    waiting: list[tuple[Call, str]] = []  # the calls that have no result yet, each with its new id
    calls_made = 0
    for turn in turns:
        message: Json = {"role": turn.role, "content": turn.text}
        if turn.reasoning and manner.reasoning == INLINE and manner.block:
            message["content"] = manner.block.around(turn.reasoning) + turn.text
        elif turn.reasoning and manner.reasoning not in (None, SPLICED):
            message[str(manner.reasoning)] = turn.reasoning
        if turn.extras:
            message |= turn.extras
        if turn.calls:
            numbered = enumerate(turn.calls, calls_made + 1)
            waiting = [(call, id_of(call, number, manner)) for number, call in numbered]
            calls_made += len(waiting)
            message["tool_calls"] = [write_call(*pair, manner) for pair in waiting]
            if manner.null_content and not turn.text:
                message["content"] = None  # Any reasoning is spliced in, as it would hide the call.
        elif turn.role == "tool" and waiting:
            link_result(message, waiting)
        if manner.parts:
            message["content"] = [{"type": "text", "text": message["content"] or ""}]
        messages.append(message)
    return messages


def id_of(call: Call, number: int, manner: Manner) -> str:
    is_unfit = manner.short_ids and not re.fullmatch(r"[a-zA-Z0-9]{9}", call.id)
    return f"call{number:05}" if is_unfit or (manner.makes_ids and not call.id) else call.id


def write_call(call: Call, call_id: str, manner: Manner) -> Json:
    arguments = to_json(call.arguments) if manner.arguments_as_string else call.arguments
    written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": call_id} | written if call_id else written


def link_result(message: Json, waiting: list[tuple[Call, str]]) -> None:
    """Dialects tie a result to its call by id, by name or by order. A template may use any."""
    by_id = [pair for pair in waiting if pair[0].id == message.get("tool_call_id")]
    by_name = [pair for pair in waiting if pair[0].name == message.get("name")]
    call, call_id = (by_id or by_name or waiting)[0]
    waiting.remove((call, call_id))
    message["name"] = call.name
    if call_id:
        message["tool_call_id"] = call_id
