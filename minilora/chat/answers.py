"""A conversation -> text, with the answers marked.

An answer is what the template adds to the text that generation would feed in, up to the token that
ends the turn. So training and generation cannot disagree, and no template needs editing.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from minilora.chat.checks import check_answer, check_asked, holds
from minilora.chat.conversation import Conversation, Remarks, Turn
from minilora.chat.format import Format
from minilora.chat.messages import Block, Style
from minilora.system.disk import Json

Pieces = list[str]  # untrained text, an answer, untrained text, an answer, ... untrained text

FEW_ANSWERS = 8  # With no more than these, rendering the chat again for each is cheap.
MARK = "\ufdd2"  # stands in a turn's content, to see what the template puts around it
UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


class Text(NamedTuple):
    pieces: Pieces
    asked: list[str]  # what the user wrote before each answer, without the chat template


class Marked(NamedTuple):
    texts: list[Text]
    prompts: list[int]  # a hash of the rendered prompt of each answer to a user's turn
    is_cut: bool = False  # whether some answers were left out, as no example could reach them


def mark_answers(
    form: Format, chat: Conversation, wanted: list[int], max_length: int, remarks: Remarks
) -> Marked:
    """One text for the whole conversation, or several if the template rewrites its past.

    `wanted` has the indices of the turns to mark.
    """
    turns = chat.turns
    style = form.style
    messages = style.messages(turns)
    render = partial(form.render, tools=chat.tools, thinking=any(turn.reasoning for turn in turns))
    texts: list[Text] = []
    prompts = []
    is_cut = False
    covered = ""  # what the pieces of the last text spell so far
    last = 0  # the index of the last answer that was marked
    whole = render(messages, False) if len(wanted) > FEW_ANSWERS else ""

    def split(some: list[Json], index: int) -> tuple[str, str, str]:
        """The text of `some` messages, and the prompt and answer of their last, turn `index`."""
        text = render(some, False)
        prompt, answer = split_turn(style, render, some, text)
        if style.block:
            answer = with_block(style.block, prompt, answer, turns[index].reasoning)
        return text, prompt, up_to_end(form, answer)

    for index in wanted:
        earlier = turns[:index]
        is_stable = covered and whole.startswith(covered)
        if is_stable:
            # Rendering all earlier turns for each answer takes quadratic time. So we render only
            # the chat's opening and the turns since the last answer, and hold that to the whole.
            opening = messages[: wanted[0]]
            before = "".join(split([*opening, messages[last]], last)[1:])
            rendered, prompt, answer = split(opening + messages[last : index + 1], index)
            rendered = covered + rendered.removeprefix(before)
            prompt = covered + prompt.removeprefix(before)
            is_stable = whole.startswith(prompt + answer)
        if not is_stable:
            rendered, prompt, answer = split(messages[: index + 1], index)
        if form.tokenizer.room(prompt, max_length) < len(prompt):
            is_cut = True
            rendered = prompt
            # A template drops the reasoning of old tool calls, so a later prompt may be shorter.
            if not is_stable and any(turn.calls or turn.extras for turn in earlier):
                continue
            break

        check_answer(turns[index], answer, form.source, remarks)
        last = index
        if not texts or not prompt.startswith(covered):
            texts.append(Text([""], []))
            covered = ""
        pieces, asked = texts[-1]
        pieces[-1:] = [prompt.removeprefix(covered), answer, ""]
        asked.append(next((turn.text for turn in earlier[::-1] if turn.role != "assistant"), ""))
        covered = prompt + answer
        if any(turn.role == "user" for turn in earlier):
            prompts.append(hash(prompt))

    # Some templates write the system text only before certain answers, so any prompt will do.
    check_asked(turns[:last], "".join(piece for text in texts for piece in text.pieces[::2]))
    if turns[-1].role != "assistant" and not is_cut:
        rendered = render(messages, False)
    if texts and rendered.startswith(covered):
        pieces[-1] = rendered.removeprefix(covered)  # the rest of the chat
    return Marked(texts, prompts, is_cut)


def split_turn(style: Style, render: Callable, messages: list[Json], text: str) -> tuple[str, str]:
    """The prompt for the last of `messages`, and its answer. `text` is all of them, rendered."""
    *earlier, last = messages
    if earlier:
        prompt = render(earlier, True)
    else:  # No template can invite an answer to nothing, so we see how it starts one.
        before = render(style.messages([Turn("assistant", MARK)]), False).partition(MARK)[0]
        if style.block:
            before = before.partition(style.block.opener)[0]
        prompt = common_start(before, text)
    if text.startswith(prompt):
        return prompt, text.removeprefix(prompt)

    # The template is not prefix-stable: it writes earlier turns otherwise once they are answered,
    # or it invites an answer otherwise than it starts one. So we put a mark at the end of the turn
    # before, and compare only what follows that.
    mark: Any = [{"type": "text", "text": MARK}] if style.parts else MARK
    earlier[-1] = earlier[-1] | {"content": (earlier[-1]["content"] or "") + mark}
    invitation = render(earlier, True)
    turn = render([*earlier, last], False)
    if MARK in invitation and MARK in turn:
        invitation = invitation.rpartition(MARK)[2]
        turn = turn.rpartition(MARK)[2]
    return prompt, turn.removeprefix(common_start(invitation, turn))


def common_start(a: str, b: str) -> str:
    """It never ends inside a tag, although `<think>` and `</think>` start alike."""
    shared = os.path.commonprefix([a, b])
    return shared if shared == a else UNFINISHED_TAG.sub("", shared)


def with_block(block: Block, prompt: str, answer: str, reasoning: str) -> str:
    """`answer`, with the reasoning that the template dropped, and closing a block left open."""
    inside, closer, rest = answer.partition(block.closer)
    missing = "" if closer and holds(inside, reasoning, []) else reasoning
    if prompt.rstrip().endswith(block.opener):
        if not closer:
            return f"{missing}\n{block.closer}{block.gap}{answer}"
        return missing + inside.rpartition(block.opener)[2] + closer + rest
    if missing and not closer:
        return block.around(missing) + answer
    return inside + missing + closer + rest


def up_to_end(form: Format, answer: str) -> str:
    for end in (*form.ends, form.eos):
        if end in answer:
            return answer.rpartition(end)[0] + end
    # The template has no end token. We add one, or the model could never learn to stop.
    return answer.removesuffix(form.closing) + form.eos
