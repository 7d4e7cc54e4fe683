"""The options about data, turned into open files, and those into examples or prompts."""

import shlex
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from minilora.chat.conversation import Conversation
from minilora.chat.encode import Encoder
from minilora.core.batch import Example
from minilora.data.dataset import DataFile, Reading, read_examples
from minilora.data.examples import Examples, Question, hold_out, without_held_out
from minilora.data.files import HELD_OUT, SAMPLE, TRAINING, Split, find_files
from minilora.data.pairs import equal_sides, pair_rows
from minilora.data.readers import make_row, read_rows
from minilora.data.rows import Row, naming
from minilora.data.shapes import turns_in, unused_columns, without_answer
from minilora.errors import InputError
from minilora.files.folder import results_among
from minilora.models.generate import check_prompt
from minilora.options.config import Config
from minilora.run.describe import Description
from minilora.run.format import row_templates
from minilora.system.disk import Json
from minilora.system.terminal import chose
from minilora.training.objective import Objective


class Datasets(NamedTuple):
    whole: Examples  # all of --data
    training: Examples
    held_out: Examples


def reading_of(
    config: Config,
    objective: Objective | None = None,
    split: Split = TRAINING,
    answers: bool = True,
) -> Reading:
    templates = row_templates(config)
    expand: Any = None
    reason_to_skip: Any = objective and objective.reason_to_skip
    if objective and type(objective).rows is not Objective.rows:
        expand = objective.rows
    samples = bool(config.samples)
    checks_unused = not (any(templates) or expand or samples or "others" in config.ignore_columns)
    if samples:  # Only what compares the model's answer with the row's needs the row's.
        answers = bool(config.reward or config.metric)
    if config.objective == "dpo" and answers:
        expand = partial(pair_rows, templates=templates)
        reason_to_skip = equal_sides
    ignored = config.ignore_columns
    return Reading(
        templates, split, answers, ignored, checks_unused, expand, reason_to_skip, samples
    )


def open_files(
    config: Config,
    objective: Objective | None = None,
    split: Split = TRAINING,
    answers: bool = True,
) -> list[DataFile]:
    """Those of --eval-data for the HELD_OUT split, and else those of --data."""
    reading = reading_of(config, objective, split, answers)
    sources = config.eval_data if split is HELD_OUT else config.data
    what = "held-out data" if split is HELD_OUT else "data"
    files = []
    for name, path in find_files(sources, split, results_among).items():
        file = DataFile(name, read_rows(name, path, reading.fits, split, config.encoding), reading)
        files.append(file)
        unused = unused_columns(file.first, file.shape)
        reason = "from " + ", ".join(name for name in file.first if name not in unused)
        if unused:
            reason += f"; not {'in the prompt' if config.samples else 'used'}: {', '.join(unused)}"
        chose(what, "the bundled, model-written sample" if name == SAMPLE else name, reason)
    return files


def examples_from(
    files: list[DataFile],
    description: Description,
    max_rows: int | None = None,
    keeps_text: bool = False,
) -> Examples:
    config = description.config
    encoder = Encoder(
        description.form,
        description.max_length,
        bool(config.max_length),
        config.train_on,
        config.old_split,
    )
    examples = read_examples(files, encoder, max_rows, keeps_text)
    check_ids(examples.used_ids(), description)
    return examples


def read_split(
    files: list[DataFile], eval_files: list[DataFile], description: Description, keeps_text: bool
) -> Datasets:
    """Only the held-out set may keep its text."""
    config = description.config
    whole = examples_from(files, description, config.max_rows, keeps_text and not eval_files)
    if eval_files:
        held_out = examples_from(eval_files, description, keeps_text=keeps_text)
        training = whole if config.old_split else without_held_out(whole, held_out)
    else:
        seed = seed_of_split(config)
        training, held_out = hold_out(whole, config.eval_fraction, seed, config.old_split)
    for record in training.records:
        record.text = None
    return Datasets(whole, training, held_out)


def seed_of_split(config: Config) -> int:
    return config.seed if config.split_seed is None else config.split_seed


def encode_rows(rows: Iterable[Json], description: Description) -> list[Example]:
    """Rows from Python, of any shape that a file's may have."""
    numbered = (make_row(row, "rows", number) for number, row in enumerate(rows, 1))
    file = DataFile("rows", numbered, reading_of(replace(description.config, samples=None)))
    return list(chain(*examples_from([file], description)))


def read_prompts(files: list[DataFile], description: Description) -> list[tuple[str, list[int]]]:
    """The text and the ids of --prompt, or else of each row's prompt."""
    config = description.config
    if config.prompt is not None:
        return [(config.prompt, prompt_ids(config.prompt, description))]
    prompts = []
    for file, row, _ in islice(chain(*files), config.max_rows):
        with naming(row):
            text, content = file.read_prompt(row, description.form)
            prompts.append((text, checked_ids(content, description)))
    return prompts


def prompt_ids(prompt: Any, description: Description, number: int = 1) -> list[int]:
    """For a prompt that is a text, a list of messages, or one that a rollout was given."""
    form = description.form
    if isinstance(prompt, Question):
        return list(prompt.prompt_ids)
    if isinstance(prompt, str):
        return checked_ids(form.bare_prompt(prompt), description)
    if not isinstance(prompt, list | tuple):
        raise InputError(
            f"Prompt {number} is a {type(prompt).__name__}. Give a text, or a list of "
            'messages such as [{"role": "user", "content": "Hello"}].'
        )
    with naming(Row("prompts", number)):
        chat = Conversation(turns_in(list(prompt), "messages", form.escape))
        return checked_ids(without_answer(chat), description)


def checked_ids(prompt: Conversation | str, description: Description) -> list[int]:
    ids = description.form.prompt_ids(prompt)
    check_prompt(ids, description.stored.sizes.positions)
    check_ids(ids, description)
    return ids


def check_ids(ids: Iterable[int], description: Description) -> None:
    highest = max(ids)
    if highest >= description.vocab:
        text = description.tokenizer.decode([highest])
        raise InputError(
            f"The token {text!r} has id {highest}, but the model has {description.vocab} rows. "
            f"Remove it from the text, or train a row for it with --add-tokens {shlex.quote(text)}"
        )
