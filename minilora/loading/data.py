"""The options about data, turned into open files and examples."""

import shlex
from functools import partial
from typing import NamedTuple

from minilora.data.content import Limits
from minilora.data.dataset import Grouping, Reading, Source, open_files
from minilora.data.dialects import Shape
from minilora.data.examples import Examples
from minilora.data.held_out import choose_held_out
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
    return Reading(
        templates=row_templates(config),
        answers=answers,
        grouping=grouping or Grouping(),
        encoding=config.encoding,
        version_1=config.format_version == 1,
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
    eval_data = open_held_out_files(config, grouping)
    if not reading.version_1:
        check_held_out(config, data, eval_data)
    return TrainingFiles(data, eval_data)


def open_held_out_files(config: Config, grouping: Grouping) -> list[Source]:
    reading = reading_of(config, grouping)
    want = Want.TO_SCORE if reading.version_1 else Want.HELD_OUT
    return open_files(config.eval_data, reading, results_among, want)


def check_held_out(config: Config, data: list[Source], eval_data: list[Source]) -> None:
    """A folder with no held-out split would give its training files again."""
    trained_on = {source.path for source in data}
    for source in eval_data:
        if source.path in trained_on and source.first.file not in config.eval_data:
            raise InputError(
                f"--eval-data has no held-out split: {source.first.file} is also trained on. Drop "
                "--eval-data, so that a share of --data is held out, or name a held-out file."
            )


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
    limits = Limits(description.max_length, description.config.train_on, keeps_text)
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
    eval_data = None
    if files.eval_data:
        eval_data = examples_from(files.eval_data, description, keeps_text=keeps_text)
    seed = config.seed if config.split_seed is None else config.split_seed
    training, held_out = choose_held_out(whole, eval_data, config.eval_fraction, seed)
    training.texts = []
    return Split(whole, training, held_out)


def check_token(number: int, description: Description) -> None:
    if number >= description.vocab:
        text = description.tokenizer.decode([number])
        raise InputError(
            f"The token {text!r} has id {number}, but the model has {description.vocab} rows. "
            f"Remove it from the text, or train a row for it with --add-tokens {shlex.quote(text)}"
        )
