"""A row -> the texts to encode, and which parts of them are trained."""

import re
import shlex
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

from minilora.data.answers import Marked, Pieces, mark_answers
from minilora.data.built_in import LITERAL
from minilora.data.chat import Format
from minilora.data.conversation import Conversation, Events, Shared
from minilora.data.dataset import Source
from minilora.data.encode import clip, overflow
from minilora.data.messages import THINK
from minilora.data.row import Row
from minilora.data.shapes import reason_to_leave_out
from minilora.data.tokenizer import BREAK, readable
from minilora.errors import InputError

# It starts with the header of a turn, and ends by inviting the assistant's.
RENDERED = re.compile(
    r"""\s*(<[^<>\s]+>\s*){0,3} (\[INST\] | <[^<>\s]+>(system|user) | <[|｜](system|user))
    .* (\[/INST\] | [>|｜](assistant|model)\b).{0,40}\Z""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


@dataclass(frozen=True)
class Limits:
    max_length: int
    cuts: bool  # If not, a row with an answer is skipped when it is longer.
    train_on: str  # response, last or all
    keeps_text: bool = False  # A metric or a list of the worst rows needs it beside the tokens.

    @property
    def too_long(self) -> str:
        if self.cuts:
            return f"the prompt fills --max-length {self.max_length}"
        return f"longer than {self.max_length:,} tokens"


@dataclass(slots=True)
class Content:
    """It is a plain text, or texts with their answers marked, or neither if the row is skipped."""

    plain: str = ""
    texts: list[Pieces] = field(default_factory=list)
    prompts: list[int] = field(default_factory=list)  # as in Marked
    asked: tuple[str, str] | None = None  # its first prompt and all of them, as the user wrote them
    whole: Marked | None = None  # the texts before they were clipped, if they are to be kept
    is_cut: bool = False
    trains: str = "marked"  # or "all", or "unmarked"
    shared: Shared | None = None
    sample: str = ""  # some of the user's own text, on which to try the tokenizer

    @property
    def size(self) -> int:
        return len(self.plain) + sum(map(len, chain.from_iterable(self.texts)))


def content_of(row: Row, source: Source, form: Format, limits: Limits, events: Events) -> Content:
    shape = source.shape
    try:
        reason = reason_to_leave_out(row, shape, source.want)
        if reason:
            return skipped(reason, events)
        found = source.reading.read(row, shape, form.escape, events)
        if isinstance(found, str):
            return from_text(found, form, limits, events)
        asked = shape.chat or any(turn.text.strip() for turn in found.turns if turn.role == "user")
        if not asked and not shape.has_turns:
            return skipped("no prompt or text", events)
        if shape.prompt:
            check_not_rendered(found.turns[0].text, shape.columns[0], form)
        return from_chat(found, form, limits, events)
    except InputError as error:
        raise row.error(str(error)) from None


def check_not_rendered(prompt: str, column: str, form: Format) -> None:
    is_left_alone = LITERAL in form.source and BREAK not in prompt
    if RENDERED.match(readable(prompt)) and not is_left_alone:
        raise InputError(
            "its prompt has been through a chat template already. Give the bare question, or to "
            "train it just as it is, add:\n"
            f"  --prompt-template {shlex.quote(f'{{{column}}}')} --chat-template none "
            "--trust-special-tokens"
        )


def skipped(reason: str, events: Events) -> Content:
    events.append(f"skipped: {reason}")
    return Content()


def from_text(text: str, form: Format, limits: Limits, events: Events) -> Content:
    if not form.without_end(text).strip():
        return skipped("no prompt or text", events)
    marker = form.wording.answer_after
    if not marker:
        return Content(plain=text, sample=text)
    prompt, found, answer = text.rpartition(marker)
    if not found:
        return skipped(f"no {marker!r} for --answer-after", events)
    if not form.without_end(answer).strip():
        return skipped("no answer", events)
    asked = prompt + marker
    prompt = form.with_bos(asked)
    marked = Marked([[prompt, form.with_end(answer), ""]], [hash(prompt)], [[asked]])
    content = clipped(marked, form, limits, "all" if limits.train_on == "all" else "marked")
    content.sample = answer
    content.asked = (asked, asked)
    if limits.keeps_text:
        content.whole = marked
    return content


def from_chat(chat: Conversation, form: Format, limits: Limits, events: Events) -> Content:
    for turn in chat.turns:
        if turn.role == "assistant":  # The template adds the end token.
            turn.text = form.without_end(turn.text)
    prompts = [turn.text.strip() for turn in chat.turns if turn.role != "assistant"]
    first = next((turn.text for turn in chat.turns if turn.role == "user"), "")
    chat = form.prepare(chat, events)
    turns = chat.turns
    wanted = [index for index, turn in enumerate(turns) if turn.is_trained]
    excluded = [index for index, turn in enumerate(turns) if turn.is_excluded and turn.is_answer]
    if not wanted:
        return skipped("marked as not to be trained" if excluded else "no answer", events)
    if excluded:
        events.append("with an answer that is marked as not to be trained, and is only context")
    if limits.train_on == "last":
        wanted = wanted[-1:]
    if len(turns) > 3 and LITERAL in form.source and not any(form.wording.templates):
        raise InputError(
            "it has several turns, and this format would join them with no roles. Add "
            "--chat-template none for ### User / ### Assistant turns, or give a chat template."
        )

    def is_too_long(prompt: str) -> bool:
        return overflow(prompt, form.tokenizer, limits.max_length) is not None

    mark = partial(mark_answers, form, chat, is_too_long=is_too_long, events=events)
    marked = mark(wanted)
    of_wanted = marked
    trains = "all" if limits.train_on == "all" else "marked"
    if trains == "all" and excluded:
        # We mark the excluded answers instead, and train the rest. That takes one whole text.
        trains = "marked"
        whole = mark(sorted(wanted + excluded))
        if len(whole.texts) == 1:
            marked = replace(
                marked, texts=[only(whole.texts[0], sorted(wanted + excluded), excluded)]
            )
            trains = "unmarked"
    if not marked.texts:
        return skipped(limits.too_long, events)

    content = clipped(marked, form, limits, trains)
    if limits.keeps_text:
        content.whole = of_wanted
    reasons = any(turn.reasoning or THINK.closer in turn.text for turn in turns if turn.is_answer)
    content.shared = Shared(chat.system, chat.tools, reasons)
    content.asked = (first, "\n".join(prompts)) if first else None
    content.sample = turns[wanted[-1]].text
    if BREAK in "".join(chain.from_iterable(content.texts)):
        events.append(
            "with a special token spelt inside a turn, kept as plain text; "
            "--trust-special-tokens makes it the token"
        )
    return content


def only(pieces: Pieces, indices: list[int], kept: list[int]) -> Pieces:
    """`pieces` mark the turns at `indices`. The result marks only those that are `kept`."""
    result = [pieces[0]]
    for index, answer, after in zip(indices, pieces[1::2], pieces[2::2], strict=False):
        if index in kept:
            result += [answer, after]
        else:
            result[-1] += answer + after
    return result


def clipped(marked: Marked, form: Format, limits: Limits, trains: str) -> Content:
    """The tokenizer takes many times a text's size, so it never sees what would be cut anyway."""
    content = Content(prompts=marked.prompts, is_cut=marked.is_cut, trains=trains)
    for pieces in marked.texts:
        kept = clip(pieces, form.tokenizer, limits.max_length)
        content.is_cut |= kept is not pieces and kept[1::2] != pieces[1::2]
        content.texts.append(kept)
    return content
