"""`evaluate`: how well a model does on a run's held-out rows, or on a data file."""

import json
import sys
from pathlib import Path

from minilora.commands.loss_figures import loss_figures, reference_losses
from minilora.commands.predictions import worst_rows
from minilora.commands.rows_to_score import choose_rows
from minilora.commands.single_file import claim_file, write_file
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.loading.loaded import Loaded, load_model
from minilora.options.config import Config
from minilora.system.disk import Json
from minilora.system.memory import tune_allocator
from minilora.system.messages import note, printable
from minilora.training.distributed import World
from minilora.training.history import shown
from minilora.training.loop import finite_or_none
from minilora.training.metrics import BUILT_IN
from minilora.training.past_run import run_of
from minilora.training.plugins import Plugins
from minilora.training.scoring import (
    Scoring,
    answer_questions,
    joined,
    plan_scoring,
    questions_of,
    to_score,
)
from minilora.training.setup.goals import metrics_of


def evaluate(given: Json, plugins: Plugins) -> None:
    weights = given.get("adapter") or given.get("model")
    run = run_of(weights) if weights else None
    examples, description, plugins, about = choose_rows(run, given, plugins)
    config = description.config
    path = predictions_path(config)
    questions = questions_of(examples, description.form, description.max_length)
    scored = list(examples.group_bounds[:-1])  # The first of a group stands for it.
    metrics = metrics_of(plugins, config)
    scoring = None
    if metrics:
        asked = [questions[index] for index in scored]
        limits = (description.max_length, config.max_new_tokens)
        scoring = plan_scoring(
            asked, metrics, description.form, *limits, shows_responses=bool(path)
        )

    reference = None
    if config.objective == "dpo":
        reference = reference_losses(run, description, plugins, examples)
    loaded = load_model(description, plugins.layer, longest=max(examples.lengths()))
    tune_allocator(keep_freed=True)
    figures, losses = loss_figures(loaded, plugins, examples, reference)
    readable = description.form.without_empty_block
    lines = [
        {"prompt": question.prompt, "reference": readable(question.reference), "loss": loss}
        for question, loss in zip(questions, losses, strict=True)
    ]
    if scoring:
        figures = joined(figures, score(loaded, scoring, [lines[index] for index in scored]))

    if path:
        write_file(path, "".join(json.dumps(line) + "\n" for line in lines))
    worst = worst_rows(questions, lines, scored, metrics[0].name if metrics else None)
    print_results(config, figures, examples, f"{about}\n{worst}")
    if not metrics and questions[0].prompt_ids:
        note("A loss does not show whether answers are right. For that, add --metric exact.")


def print_results(
    config: Config, figures: dict[str, float], examples: Examples, of_rows: str
) -> None:
    tokens = examples.trained.count(1)
    if config.json:
        finite = {name: finite_or_none(value) for name, value in figures.items()}
        rows = {"skipped_rows": examples.counts.skipped, "cut_rows": examples.counts.cut}
        print(json.dumps(finite | {"trained_tokens": tokens} | rows))
    else:
        text = ", ".join(f"{name} {shown(name, value)}" for name, value in figures.items())
        print(printable(f"{text}, over {tokens:,} trained tokens"))
    print(printable(of_rows), file=sys.stderr if config.json else sys.stdout)
    if config.predictions:
        note(f"Each example has a line in {config.predictions}.")
    else:
        note("--predictions FILE writes a line for each example.")


def predictions_path(config: Config) -> Path | None:
    if config.predictions is None:
        return None
    sources = [Path(name).expanduser().resolve() for name in config.data + config.eval_data]
    if Path(config.predictions).expanduser().resolve() in sources:
        raise InputError(f"--predictions {config.predictions} is the data. Give another name.")
    return claim_file(config.predictions, "--predictions", config.overwrite)


def score(loaded: Loaded, scoring: Scoring, lines: list[Json]) -> dict[str, float]:
    """Each metric's score. It also adds each question's response and scores to its line."""
    description = loaded.description
    answers = answer_questions(loaded, scoring, description.config.batch_size, World())
    unfinished = sum(not answer.ended for answer in answers)
    if unfinished:
        note(f"{unfinished:,} of the answers did not end within {scoring.max_new_tokens} tokens.")
    for line, answer in zip(lines, answers, strict=True):
        line["response"] = answer.text
    rows = to_score(scoring.questions, answers, description.form)
    scores = {}
    for metric in scoring.metrics:
        scores[metric.name] = metric.overall(rows)
        # A user's function may be slow, so it sees single rows only if their scores are written.
        is_wanted = description.config.predictions or metric in BUILT_IN.values()
        by_row = metric.by_row(rows) if is_wanted else [None] * len(rows)
        for line, value in zip(lines, by_row, strict=True):
            line[metric.name] = None if value is None else finite_or_none(value)
    return scores
