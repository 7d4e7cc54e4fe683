"""A conversation -> text, with the answers marked.

An answer is what the template adds to the text that generation would feed in, up to the token that
ends the turn. So training and generation cannot disagree, and no template needs editing.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from minilora.data.chat import Format
from minilora.data.conversation import Conversation, Events, Turn
from minilora.data.jinja import MARK, Render
from minilora.data.messages import Block, write_messages
from minilora.data.survival import check_answer, check_prompt, holds
from minilora.system.disk import Json

Pieces = list[str]  # untrained text, an answer, untrained text, an answer, ... untrained text
FEW_ANSWERS = 8  # With no more than these, rendering the chat again for each is cheap.
UNFINISHED_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")


@dataclass(slots=True)
class Marked:
    texts: list[Pieces] = field(default_factory=list)
    prompts: list[int] = field(default_factory=list)  # a hash for each answer to a user's turn
    asked: list[list[str]] = field(default_factory=list)  # for each text, what each answer is to
    is_cut: bool = False  # whether some answers were left out, as no example could reach them


def mark_answers(
    form: Format,
    chat: Conversation,
    wanted: list[int],
    is_too_long: Callable[[str], bool],
    events: Events,
) -> Marked:
    """One text for the whole conversation, or several if the template rewrites its past.

    `wanted` has the indices of the turns to mark.
    """
    turns = chat.turns
    messages = write_messages(turns, form.manner)
    render = form.renderer(chat.tools, thinking=any(turn.reasoning for turn in turns))
    marked = Marked()
    texts = marked.texts
    covered = ""  # what the pieces of the last text spell so far
    rendered = ""
    last = 0  # the index of the last answer that was marked
    whole = render(messages, False) if len(wanted) > FEW_ANSWERS else ""

    def split(some: list[Json], index: int) -> tuple[str, str, str]:
        """The text of `some` messages, and the prompt and answer of their last, turn `index`."""
        text = render(some, False)
        prompt, answer = split_turn(form, render, some, text)
        answer = with_block(form.manner.block, prompt, answer, turns[index])
        return text, prompt, up_to_end(form, answer)

    for index in wanted:
        turn = turns[index]
        is_stable = covered and whole.startswith(covered)
        if is_stable:
            # Rendering all earlier turns for each answer takes quadratic time. So we render only
            # the chat's opening and the turns since the last answer, and hold that to the whole.
            opening = messages[: wanted[0]]
            _, prompt, answer = split([*opening, messages[last]], last)
            before = prompt + answer
            rendered, prompt, answer = split(opening + messages[last : index + 1], index)
            rendered = covered + rendered.removeprefix(before)
            prompt = covered + prompt.removeprefix(before)
            is_stable = whole.startswith(prompt + answer)
        if not is_stable:
            rendered, prompt, answer = split(messages[: index + 1], index)
        if is_too_long(prompt):
            marked.is_cut = True
            rendered = prompt
            # A template drops the reasoning of old tool calls, so a later prompt may be shorter.
            if not is_stable and any(earlier.calls or earlier.extras for earlier in turns[:index]):
                continue
            break

        check_answer(turn, answer, form.source, events)
        last = index
        if not texts or not prompt.startswith(covered):
            texts.append([])
            marked.asked.append([])
            covered = ""
        texts[-1] += [prompt[len(covered) :], answer]
        marked.asked[-1].append(asked_before(turns, index))
        covered = prompt + answer
        if marked.prompts or any(earlier.role == "user" for earlier in turns[:index]):
            marked.prompts.append(hash(prompt))

    # Some templates write the system text only before certain answers, so any prompt will do.
    check_prompt(turns[:last], "".join(text for pieces in texts for text in pieces[::2]))
    # Every text ends in an untrained piece. For the last, that is the rest of the chat.
    for pieces in texts:
        pieces.append("")
    if texts and turns[-1].role != "assistant" and not marked.is_cut:
        rendered = render(messages, False)
    if texts and rendered.startswith(covered):
        texts[-1][-1] = rendered[len(covered) :]
    return marked


def asked_before(turns: list[Turn], index: int) -> str:
    while index > 0 and turns[index].role == "assistant":
        index -= 1
    return "" if turns[index].role == "assistant" else turns[index].text


def split_turn(form: Format, render: Render, messages: list[Json], text: str) -> tuple[str, str]:
    """The prompt for the last of `messages`, and its answer. `text` is all of them, rendered."""
    *earlier, last = messages
    if not earlier:  # No template can invite an answer to nothing, so we see how it starts one.
        stand_in = write_messages([Turn("assistant", MARK)], form.manner)
        before = render(stand_in, False).partition(MARK)[0]
        block = form.manner.block
        prompt = common_start(before.partition(block.opener)[0] if block else before, text)
        return prompt, text[len(prompt) :]

    prompt = render(earlier, True)
    if text.startswith(prompt):
        return prompt, text[len(prompt) :]

    # The template is not prefix-stable: it writes earlier turns otherwise once they are answered,
    # or it invites an answer otherwise than it starts one. So we put a mark at the end of the turn
    # before, and compare only what follows that.
    flagged = [*earlier[:-1], with_mark(earlier[-1])]
    invitation = render(flagged, True)
    turn = render([*flagged, last], False)
    if MARK in invitation and MARK in turn:
        invitation = invitation.rpartition(MARK)[2]
        turn = turn.rpartition(MARK)[2]
    return prompt, turn[len(common_start(invitation, turn)) :]


def with_mark(message: Json) -> Json:
    content = message["content"] or ""
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": MARK}]}
    return message | {"content": content + MARK}


def common_start(a: str, b: str) -> str:
    """It never ends inside a tag, although `<think>` and `</think>` start alike."""
    shared = os.path.commonprefix([a, b])
    return shared if shared == a else UNFINISHED_TAG.sub("", shared)


def with_block(block: Block | None, prompt: str, answer: str, turn: Turn) -> str:
    """`answer`, with the reasoning that the template dropped, and closing a block left open."""
    if block is None:
        return answer
    inside, is_closed, rest = answer.partition(block.closer)
    missing = "" if is_closed and holds(inside, turn.reasoning, []) else turn.reasoning
    if prompt.rstrip().endswith(block.opener):
        if not is_closed:
            return f"{missing}\n{block.closer}{block.gap}{answer}"
        return missing + inside.rpartition(block.opener)[2] + block.closer + rest
    if not missing:
        return answer
    return inside + missing + block.closer + rest if is_closed else block.around(missing) + answer


def up_to_end(form: Format, answer: str) -> str:
    for end in (*form.ends, form.eos):
        if end in answer:
            return answer[: answer.rindex(end) + len(end)]
    # The template has no end token. We add one, or the model could never learn to stop.
    return answer.removesuffix(form.closing) + form.eos
