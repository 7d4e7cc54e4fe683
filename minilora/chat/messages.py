"""Turns -> the messages that a chat template takes, in the style that it takes them.

There is no standard. One template wants a call's arguments as an object, and another as a string.
One takes reasoning as `thinking`, and another deletes it. So we render a few made-up chats in each
style, and keep the first in which their content comes out whole.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from typing import NamedTuple

from minilora.chat.conversation import ToolCall, Turn, to_json
from minilora.chat.jinja import ChatTemplate, TemplateRefuses
from minilora.errors import InputError
from minilora.system.disk import Json


class Block(NamedTuple):
    """What a model writes around its reasoning."""

    opener: str
    closer: str
    gap: str  # between the block and the answer

    def around(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning}\n{self.closer}{self.gap}"


THINK = Block("<think>", "</think>", "\n\n")
KNOWN_BLOCKS = (
    THINK,
    Block("<|channel>thought", "<channel|>", ""),
    Block("[THINK]", "[/THINK]", ""),
)
# Reasoning goes in one of these fields of the message, or else in one of two other ways.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
INLINE = "inline"  # in its content
SPLICED = "spliced"  # into the rendered text, behind the back of a template that would delete it

# The made-up chats.
QUESTION = Turn("user", "Qq1")
ANSWER = Turn("assistant", "Aa1")
THOUGHT = Turn("assistant", "Aa1", reasoning="Rr1")
RESULT = Turn("tool", "Oo1")
CALL = ToolCall("fn1", {"key1": "Vv1"}, "an_id_of_any_length")
SCHEMA = {
    "type": "object",
    "properties": {"key1": {"type": "string", "description": "A key."}},
    "required": ["key1"],
}
TOOLS = [
    {"type": "function", "function": {"name": "fn1", "description": "Dd1", "parameters": SCHEMA}}
]


@dataclass(frozen=True)
class Style:
    template: ChatTemplate
    parts: bool = False  # Content is a list of parts, and not a string.
    no_tools: list[Json] | None = None  # what stands for none
    block: Block | None = None
    reasoning: str | None = None  # where it goes, if there is any place for it
    switch: str | None = None  # the variable that turns thinking on
    has_tools: bool = False
    has_calls: bool = False
    arguments_as_string: bool = False
    null_content: bool = False  # A turn that only calls has None for its content, and not "".
    makes_ids: bool = True  # Calls that have no id get one, by which results find them.
    short_ids: bool = False  # Mistral's must be nine letters or digits.

    def render(
        self, messages: list[Json], tools: list[Json] | None, invite: bool, thinking: bool = True
    ) -> str:
        """With `invite`, the text ends by opening the assistant's turn."""
        switch = {self.switch: True} if self.switch and thinking else {}
        return self.template.render(
            messages=messages, tools=tools or self.no_tools, add_generation_prompt=invite, **switch
        )

    def attempt(self, *turns: Turn, tools: list[Json] | None = None, invite: bool = False) -> str:
        """The text, which is empty if the template refuses."""
        try:
            return self.render(self.messages(turns), tools, invite)
        except TemplateRefuses:
            return ""

    def prompt_ends_in(self, tag: str) -> bool:
        return self.attempt(QUESTION, invite=True).rstrip().endswith(tag)

    def messages(self, turns: Sequence[Turn]) -> list[Json]:
        messages = []
        waiting: list[tuple[ToolCall, str]] = []  # the calls with no result yet, with their new ids
        numbers = count(1)
        for turn in turns:
            message: Json = {"role": turn.role, "content": turn.text}
            if turn.reasoning and self.reasoning in REASONING_FIELDS:
                message[self.reasoning] = turn.reasoning
            elif turn.reasoning and self.reasoning == INLINE and self.block:
                message["content"] = self.block.around(turn.reasoning) + turn.text
            message |= turn.extras
            if turn.calls:
                waiting = [(call, self.id_of(call, next(numbers))) for call in turn.calls]
                message["tool_calls"] = [self.write_call(*pair) for pair in waiting]
                if self.null_content and not turn.text:
                    message["content"] = None  # Reasoning is spliced in, as it would hide the call.
            elif turn.role == "tool" and waiting:
                link_result(message, waiting)
            if self.parts:
                message["content"] = [{"type": "text", "text": message["content"] or ""}]
            messages.append(message)
        return messages

    def id_of(self, call: ToolCall, number: int) -> str:
        is_unfit = self.short_ids and not re.fullmatch(r"[a-zA-Z0-9]{9}", call.id)
        return f"call{number:05}" if is_unfit or (self.makes_ids and not call.id) else call.id

    def write_call(self, call: ToolCall, call_id: str) -> Json:
        arguments = to_json(call.arguments) if self.arguments_as_string else call.arguments
        written = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return {"id": call_id} | written if call_id else written


def link_result(message: Json, waiting: list[tuple[ToolCall, str]]) -> None:
    """Dialects tie a result to its call by id, by name or by order. A template may use any."""
    by_id = [pair for pair in waiting if pair[0].id == message.get("tool_call_id")]
    by_name = [pair for pair in waiting if pair[0].name == message.get("name")]
    call, call_id = (by_id or by_name or waiting)[0]
    waiting.remove((call, call_id))
    message["name"] = call.name
    if call_id:
        message["tool_call_id"] = call_id


def find_style(template: ChatTemplate) -> Style:
    return with_calls(with_reasoning(content_style(template)))


def content_style(template: ChatTemplate) -> Style:
    """Templates for pictures take only lists of parts, and some for tools cannot do with none."""
    no_tools: list[Json] | None
    for no_tools in (None, []):
        for parts in (False, True):
            style = Style(template, parts, no_tools)
            if "Aa1" in style.attempt(QUESTION, ANSWER):
                return style
    style = Style(template)
    # If the template raises here, its own words say the most.
    if "Aa1" not in style.render(style.messages([QUESTION, ANSWER]), TOOLS, False):
        raise InputError("The chat template leaves out the answer. Give another template.")
    return style


def with_reasoning(plain: Style) -> Style:
    source = plain.template.source
    blocks = [block for block in KNOWN_BLOCKS if block.opener in source]
    blocks += [block for block in KNOWN_BLOCKS if block.closer in source]
    block = blocks[0] if blocks else None

    # A hybrid model's prompt closes the block at once, unless thinking is switched on.
    for switch in (None, "enable_thinking", "thinking"):
        style = replace(plain, block=block, switch=switch)
        if not (block and style.prompt_ends_in(block.closer)):
            break
    else:
        return plain

    for place in (*REASONING_FIELDS, INLINE):
        candidate = replace(style, reasoning=place)
        answer = candidate.attempt(QUESTION, THOUGHT).rpartition("Qq1")[2]
        call = candidate.attempt(QUESTION, replace(THOUGHT, calls=(CALL,))).rpartition("Qq1")[2]
        # Some close a block of their own first, so that ours would be a second.
        is_doubled = block and max(answer.count(block.closer), call.count(block.closer)) > 1
        if answer.count("Rr1") == answer.count("Aa1") == 1 and not is_doubled:
            return candidate
    # The template knows of reasoning, but only so as to delete it.
    return replace(style, reasoning=SPLICED) if block else plain


def with_calls(style: Style) -> Style:
    style = replace(style, has_tools="Dd1" in style.attempt(QUESTION, tools=TOOLS, invite=True))
    calling = Turn("assistant", calls=(CALL,))
    without_id = Turn("assistant", calls=(CALL._replace(id=""),))
    for rest in ([RESULT, ANSWER], []):
        for as_string, null_content, short_ids in product((False, True), repeat=3):
            candidate = replace(
                style,
                has_calls=True,
                arguments_as_string=as_string,
                null_content=null_content,
                short_ids=short_ids,
            )
            text = candidate.attempt(QUESTION, calling, *rest, tools=TOOLS)
            # An object that is printed as if it were a string comes out as Python writes it.
            if "Vv1" not in text or str(CALL.arguments) in text:
                continue
            # An id that is written out would be trained, so there we make one up only if we must.
            sparing = replace(candidate, makes_ids=False)
            needs_none = sparing.attempt(QUESTION, without_id, RESULT, ANSWER, tools=TOOLS)
            return sparing if CALL.id in text and needs_none else candidate
    return style
