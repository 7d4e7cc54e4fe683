"""The options about data, turned into open files and examples."""

from collections.abc import Callable
from typing import NamedTuple

from minilora.data.dataset import Reading, Source, open_files
from minilora.data.examples import Examples
from minilora.data.held_out import choose_held_out
from minilora.data.shapes import Shape
from minilora.data.tokenise import read_examples
from minilora.errors import InputError
from minilora.formats.run_folder.listing import results_among
from minilora.loading.description import Description, row_templates
from minilora.options.config import Config
from minilora.system.disk import Json
from minilora.system.messages import note

Expand = Callable[[Json], list[Json]] | None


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


def open_training_files(config: Config, expand: Expand) -> TrainingFiles:
    reading = Reading(row_templates(config), expand=expand)
    data = open_files(config.data, reading, results_among)
    if config.eval_data and config.eval_fraction is not None:
        unused = "--eval-data" if config.eval_fraction == 0 else "--eval-fraction"
        note(f"--eval-data and --eval-fraction are both set, so {unused} is not used.")
    if not config.eval_data or config.eval_fraction == 0:
        return TrainingFiles(data, [])
    return TrainingFiles(data, open_files(config.eval_data, reading, results_among, held_out=True))


def open_evaluation_files(config: Config, expand: Expand) -> list[Source]:
    reading = Reading(row_templates(config), expand=expand)
    return open_files(config.data, reading, results_among, held_out=True)


def open_prompt_files(config: Config) -> list[Source]:
    return open_files(config.data, Reading(row_templates(config), answers=False), results_among)


def examples_from(
    sources: list[Source], description: Description, max_rows: int | None = None
) -> Examples:
    train_on = description.config.train_on
    examples = read_examples(sources, description.form, description.max_length, train_on, max_rows)
    if description.tokenizer.size > description.vocab:
        check_token(max(examples.ids), description)
    return examples


def read_split(files: TrainingFiles, description: Description) -> Split:
    config = description.config
    whole = examples_from(files.data, description, config.max_rows)
    eval_data = examples_from(files.eval_data, description) if files.eval_data else None
    training, held_out = choose_held_out(whole, eval_data, config.eval_fraction, config.seed)
    return Split(whole, training, held_out)


def check_token(number: int, description: Description) -> None:
    if number >= description.vocab:
        text = description.tokenizer.decode([number])
        raise InputError(
            f"The token {text!r} has id {number}, but the model has {description.vocab} rows. "
            f"Remove it from the text, or train a row for it with --add-tokens {text!r}."
        )
