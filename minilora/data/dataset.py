"""From --data to training and held-out examples, with every row accounted for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from tqdm import tqdm

from minilora.config import Config
from minilora.data.chat import Format, Pieces
from minilora.data.examples import Example, Examples, blocks, encode_marked, encode_plain
from minilora.data.files import SAMPLE, find_files
from minilora.data.rows import Row, read_rows
from minilora.data.shapes import Shape, detect, patterns, read_row, unknown_shape
from minilora.data.tokenizer import BREAK
from minilora.messages import InputError, chose, note


@dataclass
class Source:
    """An open file: the shape of its first row, and all its rows."""

    shape: Shape
    first: Row
    rows: Iterator[Row]


def open_files(
    config: Config, paths: Sequence[str], held_out: bool = False, answers: bool = True
) -> list[Source]:
    given, sources = patterns(config), []
    for name, path in find_files(paths, held_out).items():
        rows = read_rows(name, path, lambda columns: bool(detect(columns, given, answers)))
        sources.append(source := open_rows(config, rows, answers))
        shape = source.shape
        unused = [c for c in source.first.columns if c not in (*shape.columns, *shape.optional)]
        reason = f"{shape.name}, from {', '.join(dict.fromkeys(shape.columns))}"
        reason += f"; not used: {', '.join(unused)}" if unused else ""
        shown = "the bundled, model-written sample" if path == SAMPLE else name
        chose("held-out data" if held_out else "data", shown, reason)
    return sources


def open_data(config: Config) -> tuple[list[Source], list[Source]]:
    """The files of --data, and those of --eval-data unless evaluation is off."""
    sources = open_files(config, config.data)
    if config.eval_data and config.eval_fraction is not None:
        loser = "--eval-data" if config.eval_fraction == 0 else "--eval-fraction"
        note(f"--eval-data and --eval-fraction are both set, so {loser} is not used.")
    wanted = config.eval_data and config.eval_fraction != 0
    return sources, open_files(config, config.eval_data, held_out=True) if wanted else []


def open_rows(config: Config, rows: Iterator[Row], answers: bool = True) -> Source:
    first, given = next(rows), patterns(config)
    if (shape := detect(first.columns, given, answers)) is None:
        raise unknown_shape(first, given)
    return Source(shape, first, chain([first], rows))


def each_row(
    config: Config, sources: list[Source], answers: bool = True
) -> Iterator[tuple[Row, Shape]]:
    given = patterns(config)
    for source in sources:
        seen = set(source.first.columns)
        for row in source.rows:
            if row.columns.keys() != source.first.columns.keys():
                other, parts = detect(row.columns, given, answers), 1 + answers
                if other is None or other.columns[:parts] != source.shape.columns[:parts]:
                    raise row.error(
                        f"its columns are {list(row.columns)}, but the first row's are "
                        f"{list(source.first.columns)}. Give all rows of a file one shape."
                    )
                seen |= row.columns.keys()
            yield row, source.shape
        # A column that no row has is a misspelling, not an optional field.
        if answers and not seen.issuperset(source.shape.columns):
            raise unknown_shape(source.first, given)


def read_examples(sources: list[Source], form: Format, max_rows: int | None = None) -> Examples:
    config, tokenizer, max_length = form.config, form.tokenizer, form.config.max_length
    assert max_length, "decided when the model's config was read"
    examples, total = Examples(), 0
    events: dict[str, list[str]] = defaultdict(list)  # what befell which rows
    bos, rows = tokenizer.encode(tokenizer.bos), each_row(config, sources)
    limited = iter(tqdm(islice(rows, max_rows), "tokenising", unit=" rows", delay=1, disable=None))

    def count(event: str, row: Row) -> None:
        events[event].append(f"{row.file}:{row.number}" if sources[1:] else str(row.number))

    def keep(row: Row, texts: list[Example]) -> None:
        kept = [example for example in texts if any(example.trained[:max_length])]
        if not kept:
            return count(f"skipped: the prompt fills --max-length {max_length}", row)
        if any(any(example.trained[max_length:]) for example in texts):
            count(f"cut at --max-length {max_length}, with no end token", row)
        if len(texts) > 1:
            count("split by turn, as the chat template is not prefix-stable", row)
        for ids, trained in kept:
            start, ids, trained = trained.index(True), ids[:max_length], trained[:max_length]
            if config.train_on == "all":
                trained = [False] + [True] * (len(ids) - 1)
            examples.append(Example(ids, trained), start)

    while chunk := [(row, mark(row, shape, form)) for row, shape in islice(limited, 1024)]:
        total += len(chunk)
        plain = iter(encode_plain([text for _, text in chunk if isinstance(text, str)], form))
        pieces = [p for _, texts in chunk if isinstance(texts, list) for p in texts]
        marked = iter(encode_marked(pieces, tokenizer))
        for row, content in chunk:
            if not content:
                count(f"skipped: no {'prompt or text' if content is None else 'answer'}", row)
            elif isinstance(content, str):
                ids = next(plain)
                if len(bos) + len(ids) > max_length:
                    count(f"divided into blocks of {max_length}, with nothing lost", row)
                for block in blocks(ids, bos, max_length):
                    examples.append(block)
            else:
                if any(BREAK in piece for text in content for piece in text):
                    count("with a special token spelt inside a turn, kept as plain text", row)
                keep(row, list(islice(marked, len(content))))
    report(sources[0].first.file, total, examples, events)
    return examples


def report(file: str, total: int, examples: Examples, events: dict[str, list[str]]) -> None:
    lines = []
    for event, rows in events.items():
        first = ", ".join(rows if len(rows) <= 5 else [*rows[:5], "..."])
        lines.append(f"{len(rows):,} {event} ({'rows' if len(rows) > 1 else 'row'} {first})")
    if not len(examples):
        remedy = "Add the answers, or raise --max-length."
        raise InputError(f"{file}: no row is left to use: {'; '.join(lines)}. {remedy}")
    cut, skipped = (sum(len(events[e]) for e in events if e.startswith(w)) for w in ("cut", "skip"))
    summary = (
        f"{total:,} read: {len(examples):,} examples, {len(examples.ids):,} tokens, "
        f"{examples.trained.count(1):,} trained; {cut:,} cut, {skipped:,} skipped, "
        f"{len(examples) - len(set(examples.wholes)):,} duplicates"
    )
    note(f"\n{'':<14}".join([f"{'rows':<14}{summary}", *lines]))


def mark(row: Row, shape: Shape, form: Format) -> list[Pieces] | str | None:
    """A row's plain text, or its texts with the answers marked. None if it has nothing in it."""
    content = read_row(row, shape, form.tokenizer.escape)
    if isinstance(content, str):
        return content if form.without_end(content).strip() else None
    try:
        asked = shape.chat or content.messages[-2]["content"].strip()
        return form.mark_answers(content) if asked else None
    except InputError as error:
        raise row.error(str(error)) from None
