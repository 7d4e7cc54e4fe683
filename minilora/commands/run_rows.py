"""Which rows a run held out, and which it trained on.

A run stores none of its rows. They are read again with its settings, and its fingerprints show
whether they are still the same.
"""

import io
from collections.abc import Iterable
from contextlib import redirect_stderr
from dataclasses import replace

from minilora.data.conversation import Shared
from minilora.data.dialects import Shape
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.loading.data import (
    examples_from,
    open_held_out_files,
    open_training_files,
    read_split,
)
from minilora.loading.description import Description, describe
from minilora.options.config import STORED_ONLY, TEMPLATES, Config
from minilora.options.sources import check_still_there, resolve
from minilora.options.toml_file import read_toml
from minilora.system.disk import Json
from minilora.system.messages import chose, note
from minilora.training.checkpoint import CORRECTED
from minilora.training.history import curve
from minilora.training.past_run import PastRun
from minilora.training.plugins import Plugins
from minilora.training.schedule import step_indices
from minilora.training.setup.decide import hyperparameters
from minilora.training.setup.goals import with_objective

# An adapter records its format itself. These are the other settings that decide a run's rows.
ROW_SETTINGS = (
    *("data", "eval_data", "eval_fraction", "seed", "split_seed", "max_rows", "encoding"),
    *("max_length", "train_on", "objective", "beta", "ignore_columns", *STORED_ONLY),
)
SCORE_SETTINGS = ("metric", "max_new_tokens")
# A whole model has these built into its chat template, where they cannot read a row's columns.
FORMAT_SETTINGS = (
    *("model", "revision", "tokenizer", "add_tokens", *TEMPLATES),
    *("system", "chat_template", "answer_after", "trust_special_tokens"),
)


def settings_of(run: PastRun, wanted: Iterable[str]) -> Json:
    stored = read_toml(run.folder / names.SETTINGS)
    return {name: stored[name] for name in wanted if name in stored}


def reading_settings(run: PastRun, given: Json) -> Json:
    """The settings that read rows as the run did. `given` names its adapter, or its model."""
    if given.get("adapter"):
        place = {name: given[name] for name in ("adapter", "model", "revision") if name in given}
        return settings_of(run, ROW_SETTINGS) | place
    return settings_of(run, ROW_SETTINGS + FORMAT_SETTINGS)


def as_the_run_read(
    run: PastRun, config: Config, plugins: Plugins, shapes: list[Shape]
) -> Description:
    origin = run.origin()
    # An adapter has the format that its run chose. For a whole model, it is chosen again.
    chooses = not config.adapter
    description = describe(config, plugins.family, shapes, today=origin.date, training=chooses)
    description.form.shared = replace(
        Shared(**origin.shared), thinking=description.form.shared.thinking
    )
    return description


def read_held_out(run: PastRun, config: Config, plugins: Plugins) -> tuple[Examples, Description]:
    """`config` has the run's settings."""
    if config.eval_fraction == 0 or not curve(run.history, "eval_loss"):
        raise InputError(f"The run in {run.folder} held no rows out. Give some with --data.")
    remedy = "correct it in the run's run.toml. Or give the rows to score with --data"
    check_still_there("data", config.eval_data or config.data, remedy)
    origin = run.origin()
    if config.eval_data:  # Then the training files are not needed.
        sources = open_held_out_files(config, plugins.grouping)
        shapes = [source.shape for source in sources]
        description = as_the_run_read(run, config, plugins, shapes)
        held_out = examples_from(sources, description, keeps_text=True)
    else:
        files = open_training_files(config, plugins.grouping)
        description = as_the_run_read(run, config, plugins, files.shapes)
        held_out = read_split(files, description, keeps_text=True).held_out

    if not origin.data:
        note("Warning: the run's checkpoint is gone, so nothing shows that its rows are the same.")
    elif held_out.fingerprint() != origin.data["held-out"]:
        if not origin.may_be_corrected(held_out):
            raise InputError(
                f"These are not the rows that the run in {run.folder} held out. Its data has "
                "changed, or a flag or a missing plug-in gives other tokens. Undo that, or give "
                "the rows to score with --data."
            )
        note(CORRECTED)
    chose("scoring", f"{len(held_out):,} held-out examples", "the run's own, as there is no --data")
    return held_out, description


def overlap(run: PastRun, given: Json, plugins: Plugins, examples: Examples) -> str:
    """How many of `examples` the run trained on, as the end of a sentence about them."""
    note("The run's own data is read too, to see which of these rows it trained on.")
    steps = run.step_of(given.get("adapter") or given["model"])
    with redirect_stderr(io.StringIO()):  # What it says of the run's rows would read as of these.
        found = read_training(run, given, plugins)
        if found is None:
            return "of which an unknown number were trained on: the run's data has changed or gone"
        training, config = found
        reached = training.subset(sorted(groups_reached(config, training, steps)))

    in_training = count_among(examples, training)
    trained_on = count_among(examples, reached)
    text = f"of which the run trained on {trained_on:,}"
    if trained_on < in_training:
        text += f" ({in_training:,} are in its training data, but these weights saw only some)"
    if trained_on:
        text += ". Those say little about new rows. Without --data, only held-out rows are scored"
    if settings_of(run, ["adapter"]):
        text += ". What its starting adapter was trained on is not counted"
    return text


def read_training(run: PastRun, given: Json, plugins: Plugins) -> tuple[Examples, Config] | None:
    """The run's training examples, from its own files or else from a moved copy in --data."""
    settings = reading_settings(run, given) | settings_of(run, ("batch_size", "no_shuffle"))
    for data in (settings.get("data", ()), given["data"]):
        try:
            config = resolve(settings | {"data": data})
            grouping = with_objective(plugins, config).grouping
            files = open_training_files(config, grouping)
            description = as_the_run_read(run, config, plugins, files.shapes)
            training = read_split(files, description).training
        except InputError:
            continue
        if training.fingerprint() == run.origin().data.get("training"):
            return training, config
    return None


def groups_reached(config: Config, training: Examples, steps: int) -> set[int]:
    """Weights that were saved within the first epoch have seen only some of the training set."""
    hyper = hyperparameters(replace(config, steps=max(1, steps), lr=0), training.group_count)
    reached: set[int] = set()
    for step in range(1, steps + 1):
        reached.update(step_indices(hyper, training.group_count, step))
        if len(reached) == training.group_count:
            break
    return reached


def count_among(examples: Examples, others: Examples) -> int:
    """A row is the same if its cells are, or if its tokens are."""
    cells = set(others.row_digests)
    tokens = set(others.digests)
    pairs = zip(examples.row_digests, examples.digests, strict=True)
    return sum(of_cells in cells or of_tokens in tokens for of_cells, of_tokens in pairs)
