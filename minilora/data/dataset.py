"""Open files -> examples or prompts, one row at a time, with every row accounted for."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from tqdm import tqdm

from minilora.chat.built_in import LITERAL
from minilora.chat.conversation import Conversation, Escape, Remarks, Shared, map_leaves
from minilora.chat.encode import Encoder, Record, Skip, stable_hash
from minilora.chat.format import Format
from minilora.chat.tokenizer import BREAK, Tokenizer, readable
from minilora.core.batch import Example
from minilora.data.dialects import USE_TEMPLATES, Shape, detect, sides_of
from minilora.data.examples import Examples, Question, RowCounts
from minilora.data.files import Split
from minilora.data.readers import make_row
from minilora.data.rows import Row, RowTemplate, Templates, column, listed, naming
from minilora.data.shapes import (
    check_marks,
    check_nothing_lost,
    parse_turns,
    read_row,
    unused_columns,
    without_answer,
)
from minilora.errors import InputError
from minilora.system.disk import Json
from minilora.system.terminal import note

# It starts with the header of a turn, and ends by inviting the assistant's.
RENDERED = re.compile(
    r"""\s*(<[^<>\s]+>\s*){0,3} (\[INST\] | <[^<>\s]+>(system|user) | <[|｜](system|user))
    .* (\[/INST\] | [>|｜](assistant|model)\b).{0,40}\Z""",
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


@dataclass(frozen=True)
class Reading:
    """How rows are to be read."""

    templates: Templates
    split: Split
    answers: bool  # Rows to generate from need none.
    ignored: tuple[str, ...]  # columns
    checks_unused: bool  # Templates, or an objective of the user's, choose their own columns.
    expand: Callable[[Json], list[Json]] | None  # the objective's rows for each row of a file
    reason_to_skip: Callable[[list[Example]], str | None] | None
    prompts_only: bool  # The model is to answer them. All other cells are for its reward.

    def fits(self, names: Iterable[str]) -> int:
        columns = dict.fromkeys(names)
        if self.expand and sides_of(columns):
            return 2
        shape = detect(columns, self.templates, self.answers)
        return len(set(shape.columns)) if shape else 0

    def with_members(self, row: Row) -> tuple[Row, list[Row]]:
        """A row, and the rows to make examples of. Most give only themselves."""
        for name in self.ignored:
            row.pop(column(name), None)
        members = [row]
        if self.expand:
            with naming(row):
                given = expanded(row, self.expand)
            members = [make_row(value, row.file, row.number, row.line) for value in given]
        if not any(self.templates):
            for member in members:
                parse_turns(member)
        return row, members


def expanded(row: Row, expand: Callable[[Json], list[Json]]) -> list[Json]:
    try:
        given = expand(row)
    except KeyError as error:
        raise InputError(
            f"the objective needs the column {error}, and the columns are {listed(row)}. Add it, "
            "or rename one."
        ) from None
    if not isinstance(given, list | tuple):
        raise InputError(f"the objective gives a {type(given).__name__}. Return a list of rows.")
    return given


class DataFile:
    """An open file. Its shape is that of its first row, and its rows can be gone through once."""

    def __init__(self, name: str, rows: Iterable[Row], reading: Reading) -> None:
        self.reading = reading
        rest = map(reading.with_members, rows)
        read = []
        for row, members in rest:
            read.append((row, members))
            if members:
                break
        else:
            raise InputError(f"{name} has no rows to use. Add some, or check the objective.")
        self.rows = chain(read, rest)
        self.first = members[0]
        shape = detect(self.first, reading.templates, reading.answers)
        if shape is None:
            raise self.unknown_shape()
        self.shape: Shape = shape

    def __iter__(self) -> Iterator[tuple["DataFile", Row, list[Row]]]:
        seen = set(self.first)
        for row, members in self.rows:
            for member in members:
                if member.keys() != self.first.keys():
                    self.check_same_shape(member)
                    seen.update(member)
            yield self, row, members
        # A column that no row has is a misspelling, not an optional field.
        if self.reading.answers and not seen.issuperset(self.shape.columns):
            raise self.unknown_shape()

    def check_same_shape(self, row: Row) -> None:
        """Rows may differ in their optional columns, but not in the prompt's and the answer's."""
        shape = detect(row, self.reading.templates, self.reading.answers)
        needed = 2 if self.reading.answers and not self.shape.chat else 1
        if shape is None or shape.columns[:needed] != self.shape.columns[:needed]:
            raise InputError(
                f"{row.place}: its columns are {listed(row)}, but the first row's are "
                f"{listed(self.first)}. Give all rows of a file one shape."
            )

    def unknown_shape(self) -> InputError:
        row = self.first
        problem = f"are no known shape. Rename them, as to prompt and response. {USE_TEMPLATES}"
        if sides_of(row):
            problem = "hold a pair of answers. To train on that preference, add --objective dpo."
        if "input_ids" in row:
            problem = "hold token ids, and pre-tokenised rows are not read. Give their text."
        for template in filter(None, self.reading.templates):
            for name in set(template.columns) - row.keys():
                problem = (
                    f"lack {name!r}, which the template needs. Fix the template. To drop "
                    "one that an adapter brings, give its flag an empty text."
                )
        return InputError(f"{row.place}: the columns {listed(row)} {problem}")

    def read(self, row: Row, shape: Shape, escape: Escape, remarks: Remarks) -> Conversation | str:
        content = read_row(row, shape, escape, remarks)
        unused = unused_columns(row, shape)
        if self.reading.checks_unused:
            check_nothing_lost(row, unused, content)
        for name in unused:
            if name not in self.first:  # Those of the first row were named at the start.
                remarks.append(f"with the column {name[:80]!r}, which is not used")
        return content

    def read_prompt(self, row: Row, form: Format) -> tuple[str, Conversation | str]:
        """A row without its last answer: as the user wrote it, and as the format takes it."""
        shape = self.shape
        if isinstance(shape.text, RowTemplate):
            content: Conversation | str = shape.text.start(row)
        else:
            content = self.read(row, replace(shape, answer=None), form.escape, [])
        if isinstance(content, Conversation):
            content = without_answer(content)
            return readable(content.turns[-1].text), content
        if form.answer_after:
            content = "".join(content.rpartition(form.answer_after)[:2]) or content
        if shape.text == "text" and not form.is_plain_text:  # The adapter learnt to answer it.
            return content, Conversation([form.user_turn(content)])
        return content, content

    def encode(self, row: Row, encoder: Encoder, remarks: Remarks) -> list[Record]:
        form = encoder.form
        check_marks(row, self.shape, self.reading.split, only_split=self.reading.prompts_only)
        if self.reading.prompts_only:
            return [self.encode_prompt(row, encoder)]
        content = self.read(row, self.shape, form.escape, remarks)
        if isinstance(content, str):
            check_round_trip(row, content, form.tokenizer, remarks)
            return encoder.encode_text(content, remarks)
        self.check_chat(content, form)
        records = encoder.encode_chat(content, remarks)  # It skips a chat with no turns.
        check_round_trip(row, content.turns[-1].text, form.tokenizer, remarks)
        return records

    def encode_prompt(self, row: Row, encoder: Encoder) -> Record:
        text, prompt = self.read_prompt(row, encoder.form)
        whole = self.read(row, self.shape, encoder.form.escape, [])
        if isinstance(whole, str):
            reference = whole.removeprefix(text)
        else:
            self.check_chat(whole, encoder.form)
            last = whole.turns[-1]
            reference = readable(last.text) if last.role == "assistant" else ""
        if not text.strip():
            raise Skip("no prompt or text")
        if self.reading.answers and not reference.strip():
            raise Skip("no answer")
        record = encoder.encode_prompt(prompt)
        record.question = Question(row.place, text, record.ids, reference, row)
        return record

    def check_chat(self, chat: Conversation, form: Format) -> None:
        shape = self.shape
        turns = chat.turns
        is_asked = any(turn.text.strip() for turn in turns if turn.role == "user")
        if not (is_asked or shape.chat or shape.has_turns):
            raise Skip("no prompt or text")
        is_literal = LITERAL in form.source
        prompt = turns[0].text if shape.prompt else ""
        if RENDERED.match(readable(prompt)) and (BREAK in prompt or not is_literal):
            raise InputError(
                "its prompt has been through a chat template already. Give the bare question, or "
                "to train it just as it is, add:\n"
                f"  --prompt-template {shlex.quote(f'{{{shape.columns[0]}}}')} "
                "--chat-template none --trust-special-tokens"
            )
        has_several_turns = len(chat.with_system(form.shared.system or form.system).turns) > 3
        if is_literal and has_several_turns and not any(self.reading.templates):
            raise InputError(
                "it has several turns, and this format would join them with no roles. Add "
                "--chat-template none for ### User / ### Assistant turns, or give a chat template."
            )

    def groups_of(
        self, row: Row, members: list[Row], encoder: Encoder, remarks: Remarks, keeps_text: bool
    ) -> list[Sequence[Record]]:
        if not members:
            raise Skip("the objective gives no rows for it")
        cells = "\0".join(str(cell)[:65536] for cell in row.values())
        row_hash = stable_hash(cells.encode(errors="replace"))
        records = [record for member in members for record in self.encode(member, encoder, remarks)]
        # An objective counts on getting exactly one example for each row that it gave.
        if len(records) > len(members) > 1:
            raise Skip(
                "one of the objective's rows would become several examples, as a long text does, "
                "or a chat whose template rewrites earlier turns. For that, give another "
                "--chat-template, or --train-on last"
            )
        judge = self.reading.reason_to_skip
        if judge and (reason := judge([record.example for record in records])):
            raise Skip(reason)

        # The examples of one row, such as the blocks of a long text, must be told apart.
        for number, record in enumerate(records, row_hash):
            record.row_hash = number % 2**64
            if keeps_text:
                record.place = row.place
            else:
                record.text = None
        stay_together = len(members) > 1 and not self.reading.prompts_only
        return [records] if stay_together else list(zip(records))  # each alone


def check_round_trip(row: Row, text: str, tokenizer: Tokenizer, remarks: Remarks) -> None:
    """Some tokenizer files double spaces, or lose letters. The model would then learn that."""
    if row.number < 1000 or row.number % 256 == 0:  # Decoding is slow.
        sample = tokenizer.spelling.split(readable(text[:2000]))[0].strip()
        if tokenizer.decode(tokenizer.encode(sample)).strip() != sample:
            remarks.append(
                "or more with text that this tokenizer changes. Warning: it is trained as "
                "`preview` shows it. If that is wrong, give another --tokenizer"
            )


def read_examples(
    files: list[DataFile], encoder: Encoder, max_rows: int | None, keeps_text: bool
) -> Examples:
    """A metric, or a list of the worst rows, needs each row's text beside its tokens."""
    groups = []
    rows_with: dict[str, list[object]] = defaultdict(list)  # for each remark
    rows = tqdm(islice(chain(*files), max_rows), "tokenising", unit=" rows", delay=1, disable=None)
    read = 0
    for file, row, members in rows:
        read += 1
        remarks: Remarks = []
        try:
            with naming(row):
                groups += file.groups_of(row, members, encoder, remarks, keeps_text)
        except Skip as reason:
            remarks = [f"skipped: {reason}"]
        for remark in dict.fromkeys(remarks):
            rows_with[remark].append(f"{row.file}:{row.number}" if files[1:] else row.number)

    lines = []
    for remark in sorted(rows_with)[:30]:  # Only unused fields can be many, and they sort late.
        count = len(rows_with[remark])
        shown = ", ".join(map(str, rows_with[remark][:5])) + ", ..." * (count > 5)
        lines.append(f"{count:,} {remark} (row{'s' * (count > 1)} {shown})")
    if not groups:
        raise InputError(
            f"{row.file}: no row is left to use: {'; '.join(lines)}. Mend the rows, or give flags "
            "that suit them, such as another --max-length."
        )

    def total(start: str) -> int:
        return sum(len(rows_with[remark]) for remark in rows_with if remark.startswith(start))

    counts = RowCounts(read, total("skipped"), total("cut"), total("skipped: longer"))
    shared = encoder.shared and Shared(**map_leaves(vars(encoder.shared), str, readable))
    examples = Examples(groups, counts, shared)
    lengths = examples.lengths()
    summary = (
        f"rows          {read:,} read: {len(lengths):,} examples, {sum(lengths):,} tokens, "
        f"{examples.trained_tokens():,} trained; {counts.cut:,} cut, {counts.skipped:,} skipped, "
        f"{len(lengths) - len(set(examples.token_hashes())):,} duplicates"
    )
    note("\n              ".join([summary, *lines]))
    return examples
