"""A conversation or a plain text -> token ids, and which of them are trained."""

import hashlib
import re
from array import array
from dataclasses import dataclass
from itertools import pairwise, zip_longest
from typing import Any

from minilora.chat.answers import Marked, Pieces, Text, mark_answers
from minilora.chat.conversation import Conversation, Remarks, Shared
from minilora.chat.format import Format
from minilora.chat.tokenizer import BREAK, Tokenizer, readable
from minilora.core.batch import Example

BLOCK_LENGTH = 1024  # Plain text is divided at this many tokens, unless --max-length is given.
# The tokenizer takes many times a text's size in memory, so a long text goes in chunks. Each has
# 2^18 characters, and goes on for at most 2^20 more, to a place where no token would go on.
CHUNK = re.compile(
    r""".{262144} (?: [^\n]{0,1048575} (?=\n)  # the end of that line,
                    | .{0,1048576} \Z          # or of the text,
                    | .{0,1048575} (?=[ ])     # or the last space,
                    | .{1048576} )             # or anywhere
    | .+""",
    re.VERBOSE | re.DOTALL,
)
OPPOSITE = bytes.maketrans(b"\0\1", b"\1\0")


class Skip(Exception):
    """The row cannot be used, for this reason. The other rows still are."""


def stable_hash(content: array | bytes) -> int:
    """The same in every process, unlike hash(). Stored splits and fingerprints rest on it."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


@dataclass(slots=True)
class Record:
    """An example as it is kept: five bytes a token, where lists would take forty."""

    ids: array
    trained: bytes  # 1 for each target
    prompt_length: int = 0  # the tokens before the first answer; 0 for plain text
    text: Text | None = None  # what it was made from, uncut, if that is to be kept
    place: str = ""  # its file and row, if the text is kept
    # These are hashes. Rows that agree in them are held out together.
    first_prompt: int = 0
    all_prompts: int = 0
    row_hash: int = 0  # of its row's cells, so no model or format changes it
    question: Any = None  # If it is only a prompt, this has all that a reward needs of its row.

    @property
    def example(self) -> Example:
        return Example(self.ids.tolist(), list(map(bool, self.trained)))


@dataclass
class Encoder:
    form: Format
    max_length: int
    cuts: bool  # If not, a row with an answer is skipped when it is longer.
    train_on: str  # response, last or all
    old_split: int | None  # the format version whose held-out split is wanted
    shared: Shared | None = None  # by all chats so far

    def encode_text(self, text: str, remarks: Remarks) -> list[Record]:
        form = self.form
        if not form.without_end(text).strip():
            raise Skip("no prompt or text")
        if not form.answer_after:
            length = self.max_length if self.cuts else min(self.max_length, BLOCK_LENGTH)
            records = encode_blocks(text, form, length)
            if len(records) > 1:
                remarks.append(f"divided into blocks of {length}, with nothing lost")
            return self.with_hashes(records, [], [], text)

        before, marker, answer = text.rpartition(form.answer_after)
        if not marker:
            raise Skip(f"no {form.answer_after!r} for --answer-after")
        if not form.without_end(answer).strip():
            raise Skip("no answer")
        asked = before + marker
        prompt = form.with_bos(asked)
        marked = Marked([Text([prompt, form.with_end(answer), ""], [asked])], [hash(prompt)])
        return self.with_hashes(self.encode_marked(marked, remarks), [asked], marked.prompts)

    def encode_chat(self, chat: Conversation, remarks: Remarks) -> list[Record]:
        form = self.form
        written = written_prompts(chat)
        for turn in chat.turns:
            if turn.role == "assistant":  # The template adds the end token.
                turn.text = form.without_end(turn.text)
        chat = form.prepare(chat, remarks)

        answers = {index: turn for index, turn in enumerate(chat.turns) if turn.is_answer}
        excluded = [index for index, turn in answers.items() if turn.is_excluded]
        wanted = [n for n, turn in answers.items() if not (turn.is_excluded or turn.is_context)]
        if not wanted:
            raise Skip("marked as not to be trained" if excluded else "no answer")
        if excluded:
            remarks.append(
                "with an answer that is marked as not to be trained, and is only context"
            )
        if self.train_on == "last":
            wanted = wanted[-1:]
        marked = mark_answers(form, chat, wanted, self.max_length, remarks)

        untrained = None
        if self.train_on == "all" and excluded:
            # We mark the excluded answers instead, and train the rest. That takes one whole text.
            both = sorted(wanted + excluded)
            texts = mark_answers(form, chat, both, self.max_length, remarks).texts
            untrained = only(texts[0].pieces, both, excluded) if len(texts) == 1 else []
        records = self.encode_marked(marked, remarks, untrained)

        reasons = any(turn.reasoning or "</think>" in turn.text for turn in answers.values())
        self.narrow_shared(chat, reasons)
        return self.with_hashes(records, written, marked.prompts, answers[wanted[-1]].text)

    def encode_prompt(self, prompt: Conversation | str) -> Record:
        """Just as generation takes it. It has no target, since the model is to answer it."""
        ids = array("i", self.form.prompt_ids(prompt))
        if len(ids) >= self.max_length:
            raise self.too_long()
        if isinstance(prompt, str):
            written = [prompt]
        else:
            written = written_prompts(prompt)
            self.narrow_shared(self.form.prepare(prompt, []), reasons=False)
        return self.with_hashes([Record(ids, bytes(len(ids)), len(ids))], written, [])[0]

    def narrow_shared(self, chat: Conversation, reasons: bool) -> None:
        own = Shared(chat.system, chat.tools, reasons)
        self.shared = own.narrowed(self.shared or own)

    def too_long(self) -> Skip:
        if self.cuts:
            return Skip(f"the prompt fills --max-length {self.max_length}")
        return Skip(f"longer than {self.max_length:,} tokens")

    def encode_marked(
        self, marked: Marked, remarks: Remarks, untrained: Pieces | None = None
    ) -> list[Record]:
        """With `untrained`, all of that text is trained but for what it marks.

        If it is empty, there is no such text, and only the marked answers are safe to train.
        """
        limit = self.max_length
        texts = [untrained] if untrained else [text.pieces for text in marked.texts]
        is_cut = marked.is_cut
        records = []
        for pieces, text in zip_longest(texts, marked.texts):
            kept = clip(pieces, self.form.tokenizer, limit)
            ids, trained = encode_pieces(kept, self.form.tokenizer)
            is_cut |= kept[1::2] != pieces[1::2] or 1 in trained[limit:]
            trained = trained[:limit]
            prompt_length = trained.find(1)
            if untrained:
                trained = b"\0" + trained[1:].translate(OPPOSITE)
            elif prompt_length < 0:
                continue
            elif self.train_on == "all" and untrained is None:
                trained = b"\0".ljust(len(trained), b"\1")
            records.append(Record(array("i", ids[:limit]), trained, max(prompt_length, 0), text))
            if BREAK in "".join(kept):
                remarks.append(
                    "with a special token spelt inside a turn, kept as plain text; "
                    "--trust-special-tokens makes it the token"
                )

        # An answer without its end would teach the model not to finish.
        if not records or (is_cut and not self.cuts):
            raise self.too_long()
        if is_cut:
            remarks.append(f"cut at --max-length {limit}, with no end token")
        if len(texts) > 1:
            remarks.append("split by turn, as the chat template is not prefix-stable")
        return records

    def with_hashes(
        self, records: list[Record], written: list[str], rendered: list[int], answer: str = ""
    ) -> list[Record]:
        """A row is known by its first prompt and by all of them, as the user wrote them.

        With no prompt it is known by its text, and the parts of a long one by their tokens. Format
        version 2 went by the rendered prompts, and version 1 by the tokens.
        """
        if not written and len(records) == 1:
            written = [answer[:2000]]
        hashes = [stable_hash(readable(text).strip().encode()) for text in written]
        if self.old_split:
            hashes = rendered if self.old_split == 2 else []
        for record in records:
            own = hashes or [stable_hash(record.ids[: record.prompt_length or None])]
            record.first_prompt = own[0]
            record.all_prompts = own[-1]
        return records


def written_prompts(chat: Conversation) -> list[str]:
    """Its first prompt, and all of them."""
    first = next((turn.text for turn in chat.turns if turn.role == "user"), "")
    prompts = "\n".join(turn.text.strip() for turn in chat.turns if turn.role != "assistant")
    return [first, prompts] if first else []


def only(pieces: Pieces, indices: list[int], kept: list[int]) -> Pieces:
    """`pieces` mark the turns at `indices`. The result marks only those that are `kept`."""
    result = pieces[:1]
    for index, answer, after in zip(indices, pieces[1::2], pieces[2::2], strict=False):
        if index in kept:
            result += [answer, after]
        else:
            result[-1] += answer + after
    return result


def clip(pieces: Pieces, tokenizer: Tokenizer, max_length: int) -> Pieces:
    """The tokenizer takes many times a text's size, so it never sees what would be cut anyway."""
    room = tokenizer.room("".join(pieces), max_length)
    kept = []
    for piece in pieces:
        kept.append(piece[:room])
        room -= len(kept[-1])
    return kept


def encode_pieces(pieces: Pieces, tokenizer: Tokenizer) -> tuple[list[int], bytes]:
    """Each prompt is encoded as generation will encode it, and each answer as what follows it."""
    ids: list[int] = []
    trained = b""
    end_token = ""  # The tokenizer looks back no further than the token that ended the last answer.
    for prompt, answer in zip_longest(pieces[::2], pieces[1::2], fillvalue=""):
        prompt_ids, answer_ids = tokenizer.encode_exchange(end_token + prompt, answer)
        if prompt_ids[:1] == ids[-1:]:  # We have that end token already.
            prompt_ids = prompt_ids[1:]
        ids += prompt_ids + answer_ids
        trained += b"\0" * len(prompt_ids) + b"\1" * len(answer_ids)
        end_token = "".join(tokenizer.spelling.findall(answer)[-1:])
    return ids, b"\0" + trained[1:]  # Nothing predicts the first token.


def encode_blocks(text: str, form: Format, length: int) -> list[Record]:
    """Plain text, cut so that every token is in one block, and every block has a target."""
    tokenizer = form.tokenizer
    bos = tokenizer.encode_cached(tokenizer.bos)
    body = form.one_bos(tokenizer.bos + form.with_end(text)).removeprefix(tokenizer.bos)
    ids: list[int] = []
    for chunk in CHUNK.findall(body):
        ids += tokenizer.continuation(chunk) if ids else tokenizer.encode(chunk)

    starts = list(range(0, len(ids), length - len(bos)))
    if not bos and starts[-1] == len(ids) - 1 > 0:  # A token alone would be no target.
        starts[-1] -= 1
    blocks = (array("i", bos + ids[start:end]) for start, end in pairwise([*starts, None]))
    return [Record(block, b"\0".ljust(len(block), b"\1")) for block in blocks]
