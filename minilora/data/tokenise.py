"""From open sources to examples, with every row accounted for."""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from tqdm import tqdm

from minilora.core.batch import Example
from minilora.data.chat import Format
from minilora.data.content import Content, Limits, content_of
from minilora.data.conversation import Events, Shared, escaped
from minilora.data.dataset import Entry, Grouping, Source, each_entry
from minilora.data.encode import AT_ONCE, blocks, encode_marked, encode_plain
from minilora.data.examples import Examples, digest
from minilora.data.questions import RowText
from minilora.data.row import Row
from minilora.data.tally import Tally
from minilora.data.tokenizer import Tokenizer, readable
from minilora.system.messages import note

BLOCK_LENGTH = 1024  # Plain text is divided at this many tokens, unless --max-length is given.
ROWS_AT_ONCE = 1024  # The tokenizer is much faster on many texts together.
OBJECTS_IN_A_ROW = 40  # We allow each row this many before the garbage collector runs.
SAMPLE_LENGTH = 2000  # characters
DIGESTED_LENGTH = 2**16  # characters of a cell


class Made(NamedTuple):
    example: Example
    prompt_length: int = 0
    text_number: int = 0  # which of its content's texts it was made from


class Unencoded(NamedTuple):
    row: Row  # without its cells, which may be far longer than the part that is used
    row_digest: int
    members: list[Content]
    events: Events


Chunk = list[Unencoded]


@contextmanager
def fewer_collections() -> Iterator[None]:
    """The garbage collector would walk each chunk's many small objects, and find none to free."""
    thresholds = gc.get_threshold()
    gc.set_threshold(OBJECTS_IN_A_ROW * ROWS_AT_ONCE)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@fewer_collections()
def read_examples(
    sources: list[Source], form: Format, limits: Limits, max_rows: int | None = None
) -> Examples:
    examples = Examples()
    tally = Tally()
    shared: Shared | None = None
    is_faithful = True
    grouping = sources[0].reading.grouping
    bos = form.tokenizer.encode(form.tokenizer.bos)
    block_length = limits.max_length if limits.cuts else min(limits.max_length, BLOCK_LENGTH)
    entries = islice(each_entry(sources), max_rows)
    entries_with_bar = tqdm(entries, "tokenising", unit=" rows", delay=1, disable=None)

    for chunk in chunks(entries_with_bar, form, limits):
        contents = [content for entry in chunk for content in entry.members]
        # Decoding is slow, so after the first rows we try the tokenizer on a few of each chunk.
        tried = contents if tally.rows == 0 else contents[::256]
        is_faithful = is_faithful and check_round_trip(tried, form.tokenizer)
        plain = iter(encode_plain([content.plain for content in contents if content.plain], form))
        marked = encode_marked([text for c in contents for text in c.texts], form.tokenizer)
        for entry in chunk:
            events = entry.events
            made = []
            for content in entry.members:
                if content.plain:
                    made.append(from_plain_text(next(plain), bos, block_length, events))
                else:
                    uncut = islice(marked, len(content.texts))
                    made.append(from_marked(content, uncut, limits, events))
                if made[-1] and content.shared:
                    shared = shared.narrowed(content.shared) if shared else content.shared
            skips = reasons_to_skip(made, events, grouping)
            if not skips:
                add_entry(examples, entry, made, limits.keeps_text)
            row = entry.row
            place = f"{row.file}:{row.number}" if len(sources) > 1 else str(row.number)
            tally.add(skips or events, place)

    tally.report(sources[0].first.file, examples)
    if shared:
        tools = escaped(shared.tools, readable)
        examples.shared = replace(shared, system=readable(shared.system), tools=tools)
    return examples


def chunks(
    entries: Iterable[tuple[Entry, Source]], form: Format, limits: Limits
) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for entry, source in entries:
        row_digest = digest_of(entry.row)
        members = [content_of(row, source, form, limits, entry.events) for row in entry.members]
        chunk.append(Unencoded(entry.row._replace(columns={}), row_digest, members, entry.events))
        for content in members:
            content.sample = content.sample[:SAMPLE_LENGTH]
            size += content.size
        if len(chunk) == ROWS_AT_ONCE or size > AT_ONCE:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def digest_of(row: Row) -> int:
    cells = [str(cell)[:DIGESTED_LENGTH] for cell in row.columns.values()]
    return digest("\0".join(cells).encode(errors="replace"))


def check_round_trip(contents: list[Content], tokenizer: Tokenizer) -> bool:
    """Some tokenizer files double spaces, or lose letters. The model would then learn that."""
    texts = [readable(content.sample) for content in contents]
    texts = [tokenizer.spelling.split(text)[0].strip() for text in texts]
    for text, ids in zip(texts, tokenizer.encode_all(texts), strict=True):
        again = tokenizer.decode(ids).strip()
        if again != text:
            start = max(0, len(os.path.commonprefix([text, again])) - 20)
            # Qwen's joins a letter and its accent into one character, and only escapes show that.
            note(
                f"Warning: this tokenizer changes text. {text[start : start + 60]!a} is trained as "
                f"{again[start : start + 60]!a}. If that is wrong, give another --tokenizer."
            )
            return False
    return True


def from_plain_text(ids: list[int], bos: list[int], max_length: int, events: Events) -> list[Made]:
    if len(bos) + len(ids) > max_length:
        events.append(f"divided into blocks of {max_length}, with nothing lost")
    return [Made(block) for block in blocks(ids, bos, max_length)]


def from_marked(
    content: Content, uncut: Iterable[Example], limits: Limits, events: Events
) -> list[Made]:
    max_length = limits.max_length
    made = []
    is_cut = content.is_cut
    for number, example in enumerate(uncut):
        ids = example.ids[:max_length]
        trained = example.trained[:max_length]
        is_cut = is_cut or any(example.trained[max_length:])
        if not any(trained) and content.trains != "unmarked":
            continue
        prompt_length = trained.index(True) if any(trained) else 0
        if content.trains == "all":
            trained = [False] + [True] * (len(ids) - 1)
        if content.trains == "unmarked":
            trained = [False] + [not is_marked for is_marked in trained[1:]]
        made.append(Made(Example(ids, trained), prompt_length, number))

    if is_cut and not limits.cuts:
        made = []  # An answer without its end would teach the model not to finish.
    if content.texts and not made:
        events.append(f"skipped: {limits.too_long}")
    if made and is_cut:
        events.append(f"cut at --max-length {max_length}, with no end token")
    if made and len(content.texts) > 1:
        events.append("split by turn, as the chat template is not prefix-stable")
    return made


def reasons_to_skip(made: list[list[Made]], events: Events, grouping: Grouping) -> Events:
    """`made` has the examples of each row that an objective gave for one row of a file."""
    if not made:
        return ["skipped by the objective"]
    if len(made) > 1:
        # An objective counts on getting exactly one example for each row that it gave.
        skips = [event for event in events if event.startswith("skipped")]
        if skips:
            return skips[:1]
        if any(len(member) > 1 for member in made):
            return [
                "skipped: one of the objective's rows would become several examples, as a long "
                "text does, or a chat whose template rewrites earlier turns. For that, give "
                "another --chat-template, or --train-on last"
            ]
    if grouping.reason_to_skip and made[0]:
        reason = grouping.reason_to_skip([one.example for member in made for one in member])
        if reason:
            return [f"skipped: {reason}"]
    return []


def add_entry(
    examples: Examples, entry: Unencoded, made: list[list[Made]], keeps_text: bool
) -> None:
    first = entry.members[0]
    # A row with no prompt is known by its text, and the blocks of a long one by their tokens.
    asked = first.asked or ([first.sample] if len(made[0]) == 1 else [])
    keys = [digest(readable(text).strip().encode()) for text in asked]
    added = 0
    for content, member in zip(entry.members, made, strict=True):
        for example, prompt_length, number in member:
            starts_group = len(made) == 1 or added == 0
            # The examples of one row, such as the blocks of a long text, must be told apart.
            examples.append(
                example, prompt_length, starts_group, keys, first.prompts, entry.row_digest + added
            )
            added += 1
            whole = content.whole
            if whole:
                text = RowText(entry.row.place, whole.texts[number], whole.asked[number])
                examples.texts.append(text)
            elif keeps_text:
                examples.texts.append(RowText(entry.row.place, [], []))
