"""`evaluate`: how well a model does on a run's held-out rows, or on a data file."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from minilora.commands import run_rows
from minilora.commands.predictions import WRITTEN, worst_rows, write_predictions
from minilora.commands.single_file import claim_file
from minilora.data.examples import Examples
from minilora.data.files import SAMPLE
from minilora.errors import InputError, RunFailed
from minilora.loading.data import examples_from, open_evaluation_files
from minilora.loading.description import Description, describe
from minilora.loading.loaded import Loaded, load_model
from minilora.options.config import Config
from minilora.options.sources import resolve
from minilora.system.disk import Json
from minilora.system.memory import tune_allocator
from minilora.system.messages import chose, note, printable
from minilora.training.distributed import World
from minilora.training.dpo import pair_sums
from minilora.training.evaluation import evaluate_means, example_sums
from minilora.training.history import shown
from minilora.training.loop import finite_or_none
from minilora.training.metrics import BUILT_IN
from minilora.training.passes import BEST_PASS
from minilora.training.past_run import PastRun, run_of
from minilora.training.plugins import Plugins
from minilora.training.scoring import (
    Scoring,
    answer_questions,
    joined,
    plan_scoring,
    questions_of,
    to_score,
)
from minilora.training.setup.goals import metrics_of, with_objective

LARGEST_LOSS = 700  # Above this, the perplexity is beyond a float.


class Rows(NamedTuple):
    examples: Examples
    description: Description  # of the model to score
    plugins: Plugins
    about: str  # which rows they are


def evaluate(given: Json, plugins: Plugins) -> None:
    run = run_of(given.get("adapter") or given.get("model") or SAMPLE)
    if run and not given.get("data"):
        examples, description, plugins, about = rows_held_out(run, given, plugins)
    else:
        examples, description, plugins, about = rows_of_data(run, given, plugins)
    config = description.config
    path = predictions_path(config)
    questions = questions_of(examples, description.form, description.max_length)
    scored = list(examples.group_bounds[:-1])  # The first of a group stands for it.
    metrics = metrics_of(plugins, config)
    scoring = None
    if metrics:
        asked = [questions[index] for index in scored]
        scoring = plan_scoring(asked, metrics, description.form, config.max_new_tokens, bool(path))

    reference = None
    if config.objective == "dpo":
        reference = reference_losses(run, description, plugins, examples)
    loaded = load_model(description, plugins.layer, longest=max(examples.lengths()))
    tune_allocator(keep_freed=True)
    figures, losses = loss_figures(loaded, plugins, examples, reference)
    lines = [
        {"prompt": question.prompt, "reference": question.reference, "loss": loss}
        for question, loss in zip(questions, losses, strict=True)
    ]
    if scoring:
        figures = joined(figures, score(loaded, scoring, [lines[index] for index in scored]))

    tokens = examples.trained.count(1)
    if config.json:
        finite = {name: finite_or_none(value) for name, value in figures.items()}
        print(json.dumps(finite | {"trained_tokens": tokens}))
    else:
        text = ", ".join(f"{name} {shown(name, value)}" for name, value in figures.items())
        print(printable(f"{text}, over {tokens:,} trained tokens"))
    screen = sys.stderr if config.json else sys.stdout
    print(printable(about), file=screen)
    print(worst_rows(questions, lines, scored, metrics[0].name if metrics else None), file=screen)
    if path:
        write_predictions(path, lines)
        note(f"Each example has a line in {config.predictions}.")
    else:
        note("--predictions FILE writes a line for each example.")


def rows_held_out(run: PastRun, given: Json, plugins: Plugins) -> Rows:
    own = {name: value for name, value in given.items() if name not in ("data", "max_rows")}
    settings = run_rows.settings_of(run, run_rows.SCORE_SETTINGS)
    settings |= run_rows.reading_settings(run, given) | {"batch_size": Config.batch_size}
    is_whole_model = not given.get("adapter")
    # A whole model's rows are read as its base read them.
    config = resolve(settings | {n: own[n] for n in own if not (is_whole_model and n == "model")})
    plugins = with_objective(plugins, config)
    examples, description = run_rows.read_held_out(run, config, plugins)
    if is_whole_model:
        kept = (*run_rows.SCORE_SETTINGS, "objective", "beta", "max_length")
        model = describe(resolve(run_rows.settings_of(run, kept) | own), plugins.family)
        description = replace(model, form=description.form)
    if given.get("max_rows"):
        examples = examples.subset(range(min(given["max_rows"], examples.group_count)))
    about = f"These are {len(examples):,} examples that the run held out."
    return Rows(examples, description, plugins, about)


def rows_of_data(run: PastRun | None, given: Json, plugins: Plugins) -> Rows:
    config = resolve(given)
    own_plugins = with_objective(plugins, config)
    sources = open_evaluation_files(config, own_plugins.grouping)
    description = describe(config, plugins.family, [source.shape for source in sources])
    examples = examples_from(sources, description, config.max_rows, keeps_text=True)
    about = f"These are {len(examples):,} examples"
    if not config.data:
        about += " of the bundled sample, as there is no --data"
    if run:
        about += ", " + run_rows.overlap(run, given, plugins, examples)
    elif config.adapter:
        about += ". The adapter is not in its run's folder, so it may have trained on any of them"
    return Rows(examples, description, own_plugins, about + ".")


def predictions_path(config: Config) -> Path | None:
    if config.predictions is None:
        return None
    sources = [Path(name).expanduser().resolve() for name in config.data + config.eval_data]
    if Path(config.predictions).expanduser().resolve() in sources:
        raise InputError(f"--predictions {config.predictions} is the data. Give another name.")
    return claim_file(config.predictions, "--predictions", WRITTEN, config.overwrite)


def tokens_in_a_pass(loaded: Loaded) -> int:
    micro_tokens = loaded.description.config.micro_tokens
    if isinstance(micro_tokens, int):
        return micro_tokens
    micro_tokens = min(BEST_PASS[loaded.model.device.type], 4096)
    chose("micro-tokens", micro_tokens, "a good size for this device")
    return micro_tokens


def reference_losses(
    run: PastRun | None, scored: Description, plugins: Plugins, examples: Examples
) -> Tensor:
    """DPO's reference is the model as its run started. It is freed before the trained one loads."""
    config = scored.config
    start = replace(config, adapter=None, chat_template="none")
    if config.adapter and scored.brings_tokenizer:
        start = replace(start, tokenizer=config.tokenizer or config.adapter)
    if run:
        of_model = ("model", "revision", "tokenizer", "add_tokens")
        wanted = ("adapter",) if config.adapter else ("adapter", *of_model)
        start = replace(start, **run_rows.settings_of(run, wanted))
    reason = "the model as the run started" if run else "no run shows another start"
    chose("reference", start.adapter or start.model, reason)

    description = describe(start, plugins.family)
    loaded = load_model(description, plugins.layer, longest=max(examples.lengths()))
    if run and start.adapter:  # That adapter may have been trained further since.
        weights = dict(loaded.model.named_parameters()) | dict(loaded.model.named_buffers())
        for name, saved in run.progress().start_weights.items():
            if name in weights and weights[name].shape == saved.shape:
                weights[name].data.copy_(saved)
    losses, _ = example_sums(loaded.model, examples, tokens_in_a_pass(loaded))
    return losses


def loss_figures(
    loaded: Loaded, plugins: Plugins, examples: Examples, reference: Tensor | None
) -> tuple[dict[str, float], list[float]]:
    """The figures that need no generation, and each example's mean loss for a trained token."""
    micro_tokens = tokens_in_a_pass(loaded)
    losses, hits = example_sums(loaded.model, examples, micro_tokens)  # each [examples]
    tokens = examples.trained.count(1)
    token_loss = losses.sum().item() / tokens
    if reference is not None:
        loss, sums = pair_sums(-losses, -reference, loaded.description.config.beta)
        sums = {"loss": loss} | sums
        figures = {name: total.item() / examples.group_count for name, total in sums.items()}
    elif plugins.has_objective:
        chose("objective", plugins.names()["objective"], "a plug-in, so there is no perplexity")
        plugins.objective.start(loaded)
        figures = evaluate_means(loaded.model, plugins.objective, examples, micro_tokens, World())
    else:
        perplexity = math.exp(token_loss) if token_loss < LARGEST_LOSS else math.inf
        figures = {"loss": token_loss, "perplexity": perplexity}
    if not math.isfinite(figures["loss"] + figures.get("perplexity", 0) + token_loss):
        raise RunFailed(
            f"The loss is {figures['loss']}: the model overflows. Try --dtype bf16 or fp32."
        )
    figures["token_accuracy"] = hits.sum().item() / tokens
    pairs = zip(losses.tolist(), examples, strict=True)
    return figures, [loss / sum(example.trained) for loss, example in pairs]


def score(loaded: Loaded, scoring: Scoring, lines: list[Json]) -> dict[str, float]:
    """Each metric's score. The `lines` of the questions get their responses and their own."""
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
