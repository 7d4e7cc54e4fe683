"""How a chat template takes reasoning and tool calls, which we find out by trying.

There is no standard. One wants a call's arguments as an object, and another as a string. One takes
reasoning as `thinking`, and another deletes it. So we render a few made-up chats in each manner,
and keep the first in which their content comes out whole.
"""

from dataclasses import replace
from itertools import product

from minilora.data.conversation import Call, Conversation, Turn
from minilora.data.dialects import REASONING_FIELDS
from minilora.data.jinja import ChatTemplate, TemplateRefuses
from minilora.data.messages import BLOCKS, INLINE, SPLICED, Manner, write_messages
from minilora.errors import InputError

QUESTION = Turn("user", "Qq1")
ANSWER = Turn("assistant", "Aa1")
THOUGHT = Turn("assistant", "Aa1", reasoning="Rr1")
CALL = Call("fn1", {"key1": "Vv1"}, "an_id_of_any_length")
SCHEMA = {
    "type": "object",
    "properties": {"key1": {"type": "string", "description": "A key."}},
    "required": ["key1"],
}
TOOL = {"type": "function", "function": {"name": "fn1", "description": "Dd1", "parameters": SCHEMA}}
SWITCHES = ("enable_thinking", "thinking")


def attempt(
    template: ChatTemplate, manner: Manner, chat: Conversation, prompt: bool = False
) -> str:
    """The text, which is empty if the template refuses."""
    try:
        return render(template, manner, chat, prompt)
    except TemplateRefuses:
        return ""


def render(template: ChatTemplate, manner: Manner, chat: Conversation, prompt: bool = False) -> str:
    return template.render(
        messages=write_messages(chat.turns, manner),
        tools=chat.tools or manner.no_tools,
        add_generation_prompt=prompt,
        **manner.switch,
    )


def find_manner(template: ChatTemplate) -> Manner:
    manner = with_content(template)
    manner = with_reasoning(template, manner)
    return with_calls(template, manner)


def with_content(template: ChatTemplate) -> Manner:
    """Templates for pictures take only lists of parts, and some for tools cannot do with none."""
    chat = Conversation([QUESTION, ANSWER])
    for wants_a_list, parts in product((False, True), repeat=2):
        manner = Manner(parts=parts, no_tools=[] if wants_a_list else None)
        if ANSWER.text in attempt(template, manner, chat):
            return manner
    if ANSWER.text in attempt(template, Manner(), replace(chat, tools=[TOOL])):
        return Manner()
    render(template, Manner(), chat)  # If it raises, its own words say the most.
    raise InputError("The chat template leaves out the answer. Give another template.")


def with_reasoning(template: ChatTemplate, plain: Manner) -> Manner:
    block = next((block for block in BLOCKS if block.opener in template.source), None)
    block = block or next((block for block in BLOCKS if block.closer in template.source), None)
    manner = replace(plain, block=block)

    def closes_the_block(candidate: Manner) -> bool:
        prompt = attempt(template, candidate, Conversation([QUESTION]), prompt=True)
        return block is not None and prompt.rstrip().endswith(block.closer)

    # A hybrid model's prompt closes the block at once, unless thinking is switched on.
    if closes_the_block(manner):
        switched = [replace(manner, switch={name: True}) for name in SWITCHES]
        working = [candidate for candidate in switched if not closes_the_block(candidate)]
        if not working:
            return plain
        manner = working[0]

    for place in (*REASONING_FIELDS, INLINE) if block else REASONING_FIELDS:
        candidate = replace(manner, reasoning=place)
        answer, call = (
            attempt(template, candidate, Conversation([QUESTION, turn])).rpartition(QUESTION.text)[
                2
            ]
            for turn in (THOUGHT, replace(THOUGHT, calls=(CALL,)))
        )
        is_whole = answer.count(THOUGHT.reasoning) == answer.count(THOUGHT.text) == 1
        # Some close a block of their own first, so that ours would be a second.
        closers = max(answer.count(block.closer), call.count(block.closer)) if block else 0
        if is_whole and closers <= 1:
            return candidate
    # The template knows of reasoning, but only so as to delete it.
    return replace(manner, reasoning=SPLICED) if block else plain


def with_calls(template: ChatTemplate, manner: Manner) -> Manner:
    def chat_with(call: Call) -> Conversation:
        turns = [QUESTION, Turn("assistant", calls=(call,)), Turn("tool", "Oo1"), ANSWER]
        return Conversation(turns, [TOOL])

    offer = attempt(template, manner, Conversation([QUESTION], [TOOL]), prompt=True)
    manner = replace(manner, has_tools="Dd1" in offer)
    whole = chat_with(CALL)
    for turns, (as_string, null_content, short_ids) in product(
        (whole.turns, whole.turns[:2]), product((False, True), repeat=3)
    ):
        candidate = replace(
            manner,
            has_calls=True,
            arguments_as_string=as_string,
            null_content=null_content,
            short_ids=short_ids,
        )
        text = attempt(template, candidate, replace(whole, turns=turns))
        is_pythons_own = str(CALL.arguments) in text  # This is an object, printed as if a string.
        if "Vv1" not in text or is_pythons_own:
            continue
        # An id that is written out would be trained, so there we make one up only if we must.
        sparing = replace(candidate, makes_ids=False)
        if CALL.id in text and attempt(template, sparing, chat_with(CALL._replace(id=""))):
            return sparing
        return candidate
    return manner
