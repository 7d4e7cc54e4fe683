"""From --data to training and held-out examples, with every row accounted for."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from tqdm import tqdm

from minilora.config import Config
from minilora.data.chat import Format, Pieces
from minilora.data.examples import Example, Examples, blocks, encode_marked, encode_plain
from minilora.data.files import SAMPLE, find_files
from minilora.data.rows import Row, read_rows
from minilora.data.shapes import Conversation, Shape, detect, patterns, read_row, unknown_shape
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
        first = next(rows)
        if (shape := detect(first.columns, given, answers)) is None:
            raise unknown_shape(first, given)
        unused = [c for c in first.columns if c not in (*shape.columns, *shape.optional)]
        reason = f"{shape.name}, from {', '.join(dict.fromkeys(shape.columns))}"
        reason += f"; not used: {', '.join(unused)}" * bool(unused)
        shown = "the bundled, model-written sample" if path == SAMPLE else name
        chose("held-out data" if held_out else "data", shown, reason)
        sources.append(Source(shape, first, chain([first], rows)))
    return sources


def each_row(
    config: Config, sources: list[Source], answers: bool = True
) -> Iterator[tuple[Row, Shape]]:
    given = patterns(config)
    for source in sources:
        seen = set(source.first.columns)
        for row in source.rows:
            if row.columns.keys() != source.first.columns.keys():
                other = detect(row.columns, given, answers)
                if (
                    other is None
                    or other.columns[: 1 + answers] != source.shape.columns[: 1 + answers]
                ):
                    raise row.error(
                        f"its columns are {list(row.columns)}, but the first row's are "
                        f"{list(source.first.columns)}. Give all rows of a file one shape."
                    )
                seen |= row.columns.keys()
            yield row, source.shape
        # A column that no row has is a misspelling, not an optional field.
        if answers and not seen.issuperset(source.shape.columns):
            raise unknown_shape(source.first, given)


@dataclass
class Tally:
    rows: int = 0
    events: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, event: str, row: Row, several_files: bool) -> None:
        self.events[event].append(f"{row.file}:{row.number}" if several_files else str(row.number))

    def count(self, start: str) -> int:
        return sum(len(rows) for event, rows in self.events.items() if event.startswith(start))

    def lines(self) -> list[str]:
        return [
            f"{len(rows):,} {event} (row{'s' * (len(rows) > 1)} {', '.join(rows[:5])}"
            f"{', ...' * (len(rows) > 5)})"
            for event, rows in self.events.items()
        ]


def read_examples(
    config: Config, sources: list[Source], form: Format, max_rows: int | None = None
) -> Examples:
    max_length = config.max_length or 1024
    examples, tally, tokenizer = Examples(), Tally(), form.tokenizer
    bos, rows = tokenizer.encode(tokenizer.bos), each_row(config, sources)
    limited = iter(tqdm(islice(rows, max_rows), "tokenising", unit=" rows", delay=1, disable=None))

    def count(event: str, row: Row) -> None:
        tally.add(event, row, len(sources) > 1)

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
        tally.rows += len(chunk)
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
    if not len(examples):
        raise InputError(
            f"{sources[0].first.file}: no row is left to use: {'; '.join(tally.lines())}. "
            "Add the answers, or raise --max-length."
        )
    note(
        f"{'rows':<14}{tally.rows:,} read{' (--max-rows)' * (tally.rows == max_rows)}: "
        f"{len(examples):,} examples, {len(examples.ids):,} tokens, "
        f"{examples.trained.count(1):,} trained; {tally.count('cut'):,} cut, "
        f"{tally.count('skipped'):,} skipped, "
        f"{len(examples) - len(set(examples.wholes)):,} duplicates"
    )
    for line in tally.lines():
        note(f"{'':<14}{line}")
    return examples


def mark(row: Row, shape: Shape, form: Format) -> list[Pieces] | str | None:
    """A row's plain text, or its texts with the answers marked. None if it has nothing in it."""
    content = read_row(row, shape, form.tokenizer.escape)
    try:
        if isinstance(content, Conversation):
            asked = shape.chat or content.messages[-2]["content"].strip()
            texts = form.mark_answers(content) if asked else None
            "".join(chain.from_iterable(texts or [])).encode()
            return texts
        return content if form.without_end(content).encode().strip() else None
    except UnicodeEncodeError:
        raise row.error("half of a \\uD800 pair is not a character. Mend the row.") from None
    except InputError as error:
        raise row.error(str(error)) from None


def hold_out(examples: Examples, fraction: float | None, seed: int) -> tuple[Examples, Examples]:
    """Examples with the same prompt stay on one side, or held-out loss would reward memory."""
    wanted = min(len(examples) // 20, 200)
    if fraction is not None:
        wanted = max(round(fraction * len(examples)), int(fraction > 0))
    groups = defaultdict(list)
    for index, prompt in enumerate(examples.prompts):
        groups[prompt].append(index)
    order = list(groups.values())
    held: set[int] = set()
    random.Random(seed).shuffle(order)
    for group in order[1:]:  # one always stays to train on
        if len(held) + len(group) <= wanted:
            held.update(group)
    if wanted and not held and len(order) > 1 and len(smallest := min(order, key=len)) <= 200:
        held.update(smallest)
    if not held:
        return examples, Examples()
    rest = [index for index in range(len(examples)) if index not in held]
    return examples.subset(rest), examples.subset(sorted(held))


def split(config: Config, examples: Examples, held: Examples | None) -> tuple[Examples, Examples]:
    """Training and held-out examples. `held` is what --eval-data gave."""
    reason = "all of --eval-data"
    if held is None:
        examples, held = hold_out(examples, config.eval_fraction, config.seed)
        reason = "a seeded 5%, at most 200" if config.eval_fraction is None else "--eval-fraction"
        if not len(held) and config.eval_fraction != 0:
            reason = "too few different prompts to spare any"
    seen = set(examples.wholes)
    leaked = sum(whole in seen for whole in held.wholes)
    chose("held out", f"{len(held):,} examples, {leaked:,} also in training", reason)
    return examples, held


def open_data(config: Config) -> tuple[list[Source], list[Source]]:
    """The files of --data, and those of --eval-data unless evaluation is off."""
    sources = open_files(config, config.data)
    if config.eval_data and config.eval_fraction is not None:
        loser = "--eval-data" if config.eval_fraction == 0 else "--eval-fraction"
        note(f"--eval-data and --eval-fraction are both set, so {loser} is not used.")
    wanted = config.eval_data and config.eval_fraction != 0
    return sources, open_files(config, config.eval_data, held_out=True) if wanted else []
