"""From text to token ids, and which of them are trained."""

from collections.abc import Iterator
from itertools import pairwise

from minilora.core.batch import Example
from minilora.data.answers import Pieces
from minilora.data.chat import Format
from minilora.data.tokenizer import Tokenizer, join

STRETCH = 2**18  # how many characters of a long text are encoded at once
AT_ONCE = 2**19  # and about how many of several texts
LONGEST_LINE = 2**20
USUAL_TOKEN = 6  # A token seldom has more characters than this, on average.
MARGIN = 64  # tokens. A cut changes only the last few before it.

# A prompt's stretches, its answer, and the stretches of that answer after the prompt's last one.
Exchange = tuple[list[str], str, list[str]]


def overflow(text: str, tokenizer: Tokenizer, max_length: int) -> int | None:
    """A count of characters that holds more than `max_length` tokens, if `text` is far longer."""
    length = USUAL_TOKEN * (max_length + MARGIN)
    while length < len(text):
        if len(tokenizer.encode(text[:length])) > max_length + MARGIN:
            return length
        length *= 2
    return None


def clip(pieces: Pieces, tokenizer: Tokenizer, max_length: int) -> Pieces:
    """`pieces`, without most of what lies past their first `max_length` tokens."""
    room = overflow("".join(pieces), tokenizer, max_length)
    if room is None:
        return pieces
    kept = []
    for piece in pieces:
        kept.append(piece[:room])
        room -= len(piece)
        if room <= 0:
            break
    return kept if len(kept) % 2 else [*kept, ""]


def encode_marked(texts: list[Pieces], tokenizer: Tokenizer) -> Iterator[Example]:
    batch = []
    size = 0
    for pieces in texts:
        batch.append(pieces)
        size += sum(map(len, pieces))
        if size > AT_ONCE:
            yield from encode_batch(batch, tokenizer)
            batch = []
            size = 0
    yield from encode_batch(batch, tokenizer)


def encode_batch(texts: list[Pieces], tokenizer: Tokenizer) -> list[Example]:
    """Each prompt is encoded as generation will encode it, and each answer as what follows it."""
    cut = [list(exchanges_of(pieces, tokenizer)) for pieces in texts]
    ids_of = tokenizer.encode_each(
        stretch
        for exchanges in cut
        for prompt, _, joined in exchanges
        for stretch in prompt + joined
    )
    examples = []
    for exchanges in cut:
        ids: list[int] = []
        trained: list[bool] = []
        for number, (prompt, answer, joined) in enumerate(exchanges):
            prompt_ids = join(prompt, ids_of)
            # A later prompt was encoded after the last answer's end token, which we have already.
            repeats_end = number > 0 and prompt_ids[:1] == ids[-1:]
            new_ids = prompt_ids[1:] if repeats_end else prompt_ids
            ids += new_ids
            trained += [False] * len(new_ids)
            if not answer:
                continue
            seam = ids_of[prompt[-1]]
            joined_ids = join(joined, ids_of)
            if joined_ids[: len(seam)] == seam:
                new_ids = joined_ids[len(seam) :]
            else:  # They fused into one token at the seam, which generation could never produce.
                new_ids = tokenizer.continuation(answer)
            ids += new_ids
            trained += [True] * len(new_ids)
        examples.append(Example(ids, [False, *trained[1:]]))
    return examples


def exchanges_of(pieces: Pieces, tokenizer: Tokenizer) -> Iterator[Exchange]:
    """The last prompt is the text after the last answer, and has none of its own."""
    end_token = ""  # The tokenizer looks back no further than the token that ended the last answer.
    for prompt, answer in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        stretches = tokenizer.stretches(end_token + prompt)
        joined = tokenizer.stretches(stretches[-1] + answer) if answer else []
        yield stretches, answer, joined
        end_token = "".join(tokenizer.spelling.findall(answer)[-1:])


def encode_plain(texts: list[str], form: Format) -> list[list[int]]:
    """Each text without its BOS, and ending in one end token."""
    tokenizer = form.tokenizer
    stretches = []
    for text in texts:
        body = form.one_bos(tokenizer.bos + form.with_end(text)).removeprefix(tokenizer.bos)
        stretches.append(cut_into_stretches(body))
    results = tokenizer.encode_all([first for first, *_ in stretches])
    for ids, (_, *rest) in zip(results, stretches, strict=True):
        for stretch in rest:
            ids += tokenizer.continuation(stretch)
    return results


def cut_into_stretches(text: str) -> list[str]:
    """The tokenizer takes many times a text's size in memory, so a long one goes in stretches.

    Each ends before a new line, or else before a space, where no token would go on.
    """
    stretches = []
    start = 0
    while len(text) - start > STRETCH:
        latest = start + STRETCH + LONGEST_LINE
        end = text.find("\n", start + STRETCH, latest)
        if end < 0 and latest >= len(text):
            break
        if end < 0:
            end = max(text.rfind(" ", start + STRETCH, latest), 0) or latest
        stretches.append(text[start:end])
        start = end
    return [*stretches, text[start:]]


def blocks(ids: list[int], bos: list[int], max_length: int) -> Iterator[Example]:
    """Plain text, cut so that every token is in one block, and every block has a target."""
    cuts = [*range(0, len(ids), max_length - len(bos)), len(ids)]
    last_length = len(bos) + cuts[-1] - cuts[-2]
    if len(cuts) > 2 and last_length == 1:
        cuts[-2] -= 1
    for start, end in pairwise(cuts):
        block = bos + ids[start:end]
        yield Example(block, [False] + [True] * (len(block) - 1))
