"""An example as a question to the model: a prompt, and the answer that is wanted for it."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from minilora.core.batch import Example
from minilora.data.answers import Pieces
from minilora.data.chat import Format
from minilora.data.tokenizer import readable


class RowText(NamedTuple):
    """What an example was made from. Its tokens may be cut, but this text is whole."""

    place: str  # its file and its row
    pieces: Pieces  # Plain text has none.
    asked: list[str]  # what the user wrote before each answer, without the chat template


class Question(NamedTuple):
    place: str
    prompt: str  # as the user wrote it
    prompt_ids: Sequence[int]  # as the model reads it. Plain text has none.
    reference: str


def question_of(example: Example, text: RowText, form: Format, max_length: int) -> Question:
    """A chat asks for its last answer, or in a cut example for the last one that began."""
    tokenizer = form.tokenizer
    for number in reversed(range(len(text.asked))):
        answer_at = 2 * number + 1
        prompt_ids = array("i", tokenizer.encode("".join(text.pieces[:answer_at])))
        if len(prompt_ids) < max_length or number == 0:
            reference = readable(form.without_end(text.pieces[answer_at]))
            return Question(text.place, readable(text.asked[number]), prompt_ids, reference)
    whole = tokenizer.decode(example.ids).removeprefix(tokenizer.bos)
    return Question(text.place, "", [], form.without_end(whole))
