"""The options about data, turned into open files and examples."""

import shlex
from functools import partial
from typing import NamedTuple

from minilora.data.content import Limits
from minilora.data.dataset import Grouping, Reading, Source, open_files
from minilora.data.dialects import Shape
from minilora.data.examples import Examples
from minilora.data.held_out import hold_out, without_held_out
from minilora.data.splits import Want
from minilora.data.tokenise import read_examples
from minilora.data.tokenizer import load_tokenizer
from minilora.errors import InputError
from minilora.formats.run_folder.listing import results_among
from minilora.loading.description import Description
from minilora.loading.format import row_templates
from minilora.options.config import Config
from minilora.system.hub import Repo
from minilora.system.messages import note


class TrainingFiles(NamedTuple):
    data: list[Source]
    eval_data: list[Source]

    @property
    def shapes(self) -> list[Shape]:
        return [source.shape for source in self.data + self.eval_data]


class Split(NamedTuple):
    whole: Examples  # all of --data
    training: Examples
    held_out: Examples


def reading_of(config: Config, grouping: Grouping | None = None, answers: bool = True) -> Reading:
    templates = row_templates(config)
    has_own_rows = grouping and grouping.rows and config.objective != "dpo"
    return Reading(
        templates=templates,
        ignored=config.ignore_columns,
        checks_unused=not (any(templates) or has_own_rows or "others" in config.ignore_columns),
        answers=answers,
        grouping=grouping or Grouping(),
        encoding=config.encoding,
        keeps_format=partial(flags_that_keep_the_format, config),
    )


def flags_that_keep_the_format(config: Config) -> list[str]:
    """A {column} template is the whole text, unless a chat template is asked for as well."""
    if config.chat_template == "none":
        return []
    if config.chat_template:
        return ["--chat-template", config.chat_template]
    repo = Repo(config.tokenizer) if config.tokenizer else Repo(str(config.model), config.revision)
    return ["--chat-template", "model"] if load_tokenizer(repo).chat_template else []


def open_training_files(config: Config, grouping: Grouping) -> TrainingFiles:
    reading = reading_of(config, grouping)
    data = open_files(config.data, reading, results_among)
    if config.eval_data and config.eval_fraction is not None:
        unused = "--eval-data" if config.eval_fraction == 0 else "--eval-fraction"
        note(f"--eval-data and --eval-fraction are both set, so {unused} is not used.")
    if not config.eval_data or config.eval_fraction == 0:
        return TrainingFiles(data, [])
    return TrainingFiles(data, open_held_out_files(config, grouping))


def open_held_out_files(config: Config, grouping: Grouping) -> list[Source]:
    return open_files(config.eval_data, reading_of(config, grouping), results_among, Want.HELD_OUT)


def open_evaluation_files(config: Config, grouping: Grouping) -> list[Source]:
    return open_files(config.data, reading_of(config, grouping), results_among, Want.TO_SCORE)


def open_prompt_files(config: Config) -> list[Source]:
    return open_files(config.data, reading_of(config, answers=False), results_among)


def examples_from(
    sources: list[Source],
    description: Description,
    max_rows: int | None = None,
    keeps_text: bool = False,
) -> Examples:
    config = description.config
    limits = Limits(description.max_length, bool(config.max_length), config.train_on, keeps_text)
    examples = read_examples(sources, description.form, limits, max_rows)
    if description.tokenizer.size > description.vocab:
        check_token(max(examples.ids), description)
    return examples


def read_split(files: TrainingFiles, description: Description, keeps_text: bool = False) -> Split:
    """With `keeps_text`, the held-out examples have their text beside their tokens."""
    config = description.config
    whole = examples_from(
        files.data, description, config.max_rows, keeps_text and not files.eval_data
    )
    if files.eval_data:
        held_out = examples_from(files.eval_data, description, keeps_text=keeps_text)
        training = whole if config.old_split else without_held_out(whole, held_out)
    else:
        seed = seed_of_split(config)
        training, held_out = hold_out(whole, config.eval_fraction, seed, config.old_split)
    training.texts = []
    return Split(whole, training, held_out)


def seed_of_split(config: Config) -> int:
    return config.seed if config.split_seed is None else config.split_seed


def check_token(number: int, description: Description) -> None:
    if number >= description.vocab:
        text = description.tokenizer.decode([number])
        raise InputError(
            f"The token {text!r} has id {number}, but the model has {description.vocab} rows. "
            f"Remove it from the text, or train a row for it with --add-tokens {shlex.quote(text)}"
        )
