"""From open sources to examples, with every row accounted for."""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

from tqdm import tqdm

from minilora.core.batch import Example
from minilora.data.chat import Format
from minilora.data.content import Content, Limits, content_of
from minilora.data.conversation import Events, Shared, escaped
from minilora.data.dataset import Entry, Source, each_entry
from minilora.data.encode import AT_ONCE, blocks, encode_marked, encode_plain
from minilora.data.examples import Examples
from minilora.data.tally import Tally
from minilora.data.tokenizer import Tokenizer, readable
from minilora.system.messages import note

ROWS_AT_ONCE = 1024  # The tokenizer is much faster on many texts together.
OBJECTS_IN_A_ROW = 40  # We allow each row this many before the garbage collector runs.
SAMPLE_LENGTH = 2000  # characters

Made = list[tuple[Example, int]]  # each example, with the length of its prompt
Chunk = list[tuple[Entry, list[Content]]]  # each entry, with the content of each of its members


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
    bos = form.tokenizer.encode(form.tokenizer.bos)
    entries = islice(each_entry(sources), max_rows)
    entries_with_bar = tqdm(entries, "tokenising", unit=" rows", delay=1, disable=None)

    for chunk in chunks(entries_with_bar, form, limits):
        contents = [content for _, members in chunk for content in members]
        # Decoding is slow, so after the first rows we try the tokenizer on a few of each chunk.
        tried = contents if tally.rows == 0 else contents[::256]
        is_faithful = is_faithful and check_round_trip(tried, form.tokenizer)
        plain = iter(encode_plain([content.plain for content in contents if content.plain], form))
        marked = encode_marked([text for c in contents for text in c.texts], form.tokenizer)
        for entry, members in chunk:
            events = entry.events
            made = []
            for content in members:
                if content.plain:
                    made.append(from_plain_text(next(plain), bos, limits.max_length, events))
                else:
                    uncut = islice(marked, len(content.texts))
                    made.append(from_marked(content, uncut, limits.max_length, events))
                if made[-1] and content.shared:
                    shared = shared.narrowed(content.shared) if shared else content.shared
            prompts = members[0].prompts if members and not form.wording.version_1 else []
            events = add_entry(examples, made, prompts, events)
            row = entry.row
            tally.add(events, f"{row.file}:{row.number}" if len(sources) > 1 else str(row.number))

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
        members = [content_of(row, source, form, limits, entry.events) for row in entry.members]
        # Only the row's place is needed from here on, and its text may be far longer than its part.
        chunk.append((Entry(entry.row._replace(columns={}), [], entry.events), members))
        for content in members:
            content.sample = content.sample[:SAMPLE_LENGTH]
            size += content.size
        if len(chunk) == ROWS_AT_ONCE or size > AT_ONCE:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def check_round_trip(contents: list[Content], tokenizer: Tokenizer) -> bool:
    """Some tokenizer files double spaces, or lose letters. The model would then learn that."""
    texts = [readable(content.sample) for content in contents]
    texts = [tokenizer.spelling.split(text)[0].strip() for text in texts]
    for text, ids in zip(texts, tokenizer.encode_all(texts), strict=True):
        again = tokenizer.decode(ids).strip()
        if again != text:
            start = max(0, len(os.path.commonprefix([text, again])) - 20)
            note(
                f"Warning: this tokenizer changes text. {text[start : start + 60]!r} is trained as "
                f"{again[start : start + 60]!r}. If that is wrong, give another --tokenizer."
            )
            return False
    return True


def from_plain_text(ids: list[int], bos: list[int], max_length: int, events: Events) -> Made:
    if len(bos) + len(ids) > max_length:
        events.append(f"divided into blocks of {max_length}, with nothing lost")
    return [(block, 0) for block in blocks(ids, bos, max_length)]


def from_marked(
    content: Content, uncut: Iterable[Example], max_length: int, events: Events
) -> Made:
    made = []
    is_cut = content.is_cut
    for example in uncut:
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
        made.append((Example(ids, trained), prompt_length))

    if content.texts and not made:
        events.append(f"skipped: the prompt fills --max-length {max_length}")
    if made and is_cut:
        events.append(f"cut at --max-length {max_length}, with no end token")
    if made and len(content.texts) > 1:
        events.append("split by turn, as the chat template is not prefix-stable")
    return made


def add_entry(examples: Examples, made: list[Made], prompts: list[int], events: Events) -> Events:
    """Add what the members of one entry made. Returns what is to be reported of that entry."""
    if not made:
        return ["skipped by the objective"]
    if len(made) == 1:
        for example, prompt_length in made[0]:
            examples.append(example, prompt_length, prompts=prompts)
        return events

    # An objective counts on getting exactly one example for each row that it gave.
    skips = [event for event in events if event.startswith("skipped")]
    if skips:
        return skips[:1]
    if any(len(member) > 1 for member in made):
        return ["skipped: one of the objective's rows would become several examples"]
    for index, [(example, prompt_length)] in enumerate(made):
        examples.append(example, prompt_length, starts_group=index == 0, prompts=prompts)
    return events
