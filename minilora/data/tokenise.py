"""From open sources to examples, with every row accounted for."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from tqdm import tqdm

from minilora.core.batch import Example
from minilora.data.chat import Format, Pieces
from minilora.data.dataset import Source, each_entry
from minilora.data.encode import blocks, encode_marked, encode_plain
from minilora.data.examples import Examples
from minilora.data.rows import Row
from minilora.data.shapes import Shape, read_row
from minilora.data.tokenizer import BREAK
from minilora.errors import InputError
from minilora.system.messages import note

ROWS_AT_ONCE = 1024  # The tokenizer is much faster on many texts together.

Content = list[Pieces] | str | None  # texts with their answers marked, plain text, or nothing
Made = list[tuple[Example, int]]  # each example, with the length of its prompt


def read_examples(
    sources: list[Source], form: Format, max_length: int, train_on: str, max_rows: int | None = None
) -> Examples:
    examples = Examples()
    rows_read = 0
    rows_by_event: dict[str, list[str]] = defaultdict(list)
    bos = form.tokenizer.encode(form.tokenizer.bos)
    entries = islice(each_entry(sources), max_rows)
    entries_with_bar = iter(tqdm(entries, "tokenising", unit=" rows", delay=1, disable=None))

    while chunk := list(islice(entries_with_bar, ROWS_AT_ONCE)):
        rows_read += len(chunk)
        contents = [content_of(row, shape, form) for entry, shape in chunk for row in entry.members]
        encoded = zip(contents, encode(contents, form), strict=True)
        for entry, _ in chunk:
            events: list[str] = []
            made = []
            for content, tokens in islice(encoded, len(entry.members)):
                if isinstance(content, str):
                    made.append(from_plain_text(tokens, bos, max_length, events))
                else:
                    made.append(from_turns(content, tokens, max_length, train_on, events))
            events = add_entry(examples, made, events)

            row = entry.row
            label = f"{row.file}:{row.number}" if len(sources) > 1 else str(row.number)
            for event in dict.fromkeys(events):
                rows_by_event[event].append(label)
    report(sources[0].first.file, rows_read, examples, rows_by_event)
    return examples


def content_of(row: Row, shape: Shape, form: Format) -> Content:
    content = read_row(row, shape, form.tokenizer.escape)
    if isinstance(content, str):
        return content if form.without_end(content).strip() else None
    has_prompt = shape.chat or content.messages[-2]["content"].strip()
    if not has_prompt:
        return None
    try:
        return form.mark_answers(content)
    except InputError as error:
        raise row.error(str(error)) from None


def encode(contents: list[Content], form: Format) -> Iterator[list]:
    """For each content, the ids of its plain text, or an example for each of its marked texts."""
    plain_texts = [content for content in contents if isinstance(content, str)]
    marked_texts = [text for content in contents if isinstance(content, list) for text in content]
    plain = iter(encode_plain(plain_texts, form))
    marked = iter(encode_marked(marked_texts, form.tokenizer))
    for content in contents:
        if isinstance(content, str):
            yield next(plain)
        else:
            yield list(islice(marked, len(content or ())))


def from_plain_text(ids: list[int], bos: list[int], max_length: int, events: list[str]) -> Made:
    if len(bos) + len(ids) > max_length:
        events.append(f"divided into blocks of {max_length}, with nothing lost")
    return [(block, 0) for block in blocks(ids, bos, max_length)]


def from_turns(
    texts: list[Pieces] | None,
    uncut: list[Example],
    max_length: int,
    train_on: str,
    events: list[str],
) -> Made:
    if not texts:
        events.append("skipped: no prompt or text" if texts is None else "skipped: no answer")
        return []
    if any(BREAK in piece for text in texts for piece in text):
        events.append("with a special token spelt inside a turn, kept as plain text")
    usable = [example for example in uncut if any(example.trained[:max_length])]
    if not usable:
        events.append(f"skipped: the prompt fills --max-length {max_length}")
        return []
    if any(any(example.trained[max_length:]) for example in uncut):
        events.append(f"cut at --max-length {max_length}, with no end token")
    if len(uncut) > 1:
        events.append("split by turn, as the chat template is not prefix-stable")

    made = []
    for example in usable:
        ids = example.ids[:max_length]
        trained = example.trained[:max_length]
        prompt_length = trained.index(True)
        if train_on == "all":
            trained = [False] + [True] * (len(ids) - 1)
        made.append((Example(ids, trained), prompt_length))
    return made


def add_entry(examples: Examples, made: list[Made], events: list[str]) -> list[str]:
    """Add what the members of one entry made. Returns what is to be reported of that entry."""
    if not made:
        return ["skipped by the objective"]
    if len(made) == 1:
        for example, prompt_length in made[0]:
            examples.append(example, prompt_length)
        return events

    # An objective counts on getting exactly one example for each row that it gave.
    skips = [event for event in events if event.startswith("skipped")]
    if skips:
        return skips[:1]
    if any(len(member) > 1 for member in made):
        return ["skipped: one of the objective's rows would become several examples"]
    for index, [(example, prompt_length)] in enumerate(made):
        examples.append(example, prompt_length, starts_group=index == 0)
    return events


def report(
    file: str, rows_read: int, examples: Examples, rows_by_event: dict[str, list[str]]
) -> None:
    lines = []
    cut = 0
    skipped = 0
    for event, rows in rows_by_event.items():
        shown = rows if len(rows) <= 5 else [*rows[:5], "..."]
        noun = "row" if len(rows) == 1 else "rows"
        lines.append(f"{len(rows):,} {event} ({noun} {', '.join(shown)})")
        if event.startswith("cut"):
            cut += len(rows)
        if event.startswith("skipped"):
            skipped += len(rows)
    if not len(examples):
        remedy = "Add the answers, or raise --max-length."
        raise InputError(f"{file}: no row is left to use: {'; '.join(lines)}. {remedy}")
    duplicates = len(examples) - len(set(examples.digests))
    summary = (
        f"{rows_read:,} read: {len(examples):,} examples, {len(examples.ids):,} tokens, "
        f"{examples.trained.count(1):,} trained; {cut:,} cut, {skipped:,} skipped, "
        f"{duplicates:,} duplicates"
    )
    note(f"{'rows':<14}{summary}")
    for line in lines:
        note(f"{'':<14}{line}")
