"""The rows that `evaluate` scores, and a true account of which they are."""

import io
from contextlib import redirect_stderr
from dataclasses import replace
from typing import NamedTuple

from minilora.commands import run_rows
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.loading.data import examples_from, open_evaluation_files
from minilora.loading.description import Description, describe
from minilora.options.sources import resolve
from minilora.system.disk import Json
from minilora.training.past_run import PastRun
from minilora.training.plugins import Plugins
from minilora.training.setup.goals import with_metric, with_objective


class Rows(NamedTuple):
    examples: Examples
    description: Description  # of the model to score
    plugins: Plugins
    about: str  # which rows they are


def choose_rows(run: PastRun | None, given: Json, plugins: Plugins) -> Rows:
    if run and not given.get("data"):
        return rows_held_out(run, given, plugins)
    return rows_of_data(run, given, plugins)


def rows_held_out(run: PastRun, given: Json, plugins: Plugins) -> Rows:
    own = {name: value for name, value in given.items() if name not in ("data", "max_rows")}
    scores = run_rows.settings_of(run, run_rows.SCORE_SETTINGS)
    reading = run_rows.reading_settings(run, given)
    # `reading` names the model to read rows with. For a whole model, that is its base.
    config = resolve(scores | reading | {name: own[name] for name in own.keys() - {"model"}})
    plugins = with_objective(plugins, config)
    examples, description = run_rows.read_held_out(run, config, plugins)
    if not given.get("adapter"):
        settings = scores | run_rows.settings_of(run, run_rows.ROW_SETTINGS) | own
        model = describe(resolve(settings), plugins.family)
        description = replace(model, form=description.form)
    if given.get("max_rows"):
        examples = examples.subset(range(min(given["max_rows"], examples.group_count)))
    about = f"These are {len(examples):,} examples that the run held out."
    leaked = run.origin().held_out.get("also_in_training")
    if leaked:
        about += f" But {leaked} of all that it held out are also in its training data."
    return Rows(examples, description, plugins, about)


def rows_of_data(run: PastRun | None, given: Json, plugins: Plugins) -> Rows:
    config = resolve(objective_of_run(run, given, plugins) | given if run else given)
    own_plugins = with_objective(plugins, config)
    sources = open_evaluation_files(config, own_plugins.grouping)
    shapes = [source.shape for source in sources]
    if run and all(shape.text for shape in shapes):  # It is divided as the run's own text was.
        config = replace(config, **run_rows.settings_of(run, {"max_length"} - given.keys()))
    description = describe(with_metric(config, own_plugins, shapes), plugins.family, shapes)
    examples = examples_from(sources, description, config.max_rows, keeps_text=True)
    about = f"These are {len(examples):,} examples"
    if not config.data:
        about += " of the bundled sample, as there is no --data"
    if run:
        about += ", " + run_rows.overlap(run, given, plugins, examples)
    elif config.adapter:
        about += ". The adapter is not in its run's folder, so it may have trained on any of them"
    return Rows(examples, description, own_plugins, about + ".")


def objective_of_run(run: PastRun, given: Json, plugins: Plugins) -> Json:
    """After DPO, rows of pairs are scored as the run scored them. Other rows are plain answers."""
    settings = run_rows.settings_of(run, ("objective", "beta"))
    if settings.get("objective") != "dpo" or given.get("objective", "dpo") != "dpo":
        return {}
    try:
        with redirect_stderr(io.StringIO()):  # The files are opened again, and announced then.
            config = resolve(settings | given)
            open_evaluation_files(config, with_objective(plugins, config).grouping)
    except InputError:
        return {}
    return settings
