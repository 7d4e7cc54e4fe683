"""`evaluate`: how well a model does on a run's held-out rows, or on a data file.

A run stores none of its rows. They are read again with its settings, and its fingerprints show
whether they are still the same.
"""

import io
import json
import math
import sys
from collections.abc import Iterable
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from minilora.core.adapt import changing_weights
from minilora.core.device import best_kind
from minilora.data.examples import Examples, question_of
from minilora.data.files import HELD_OUT, TO_SCORE
from minilora.errors import InputError, RunFailed
from minilora.files.adapter import adapter_fingerprints
from minilora.files.folder import claim_file, write_file
from minilora.options.config import STORED_ONLY, TEMPLATES, Config
from minilora.options.plugins import Plugins
from minilora.options.sources import absolute, resolve
from minilora.run.checkpoint import check_adapter, check_rows, past_run
from minilora.run.data import examples_from, open_files
from minilora.run.describe import Description, describe
from minilora.run.evaluation import (
    Scoring,
    add_scores,
    evaluate_means,
    example_sums,
    first_metric,
    plan_scoring,
)
from minilora.run.loaded import Loaded, load_model
from minilora.run.log import figures_text, held_out_curves
from minilora.run.metrics import BUILT_IN, mean_reward
from minilora.run.prepare import read_data, with_metric, with_objective
from minilora.system.disk import Json
from minilora.system.memory import tune_allocator
from minilora.system.terminal import chose, note, printable
from minilora.training.dpo import pair_sums
from minilora.training.loop import finite_or_none
from minilora.training.passes import BEST_PASS, largest_useful_pass

# fmt: off
# An adapter records its format itself. These are the other settings that decide a run's rows.
ROW_SETTINGS = (
    "data", "eval_data", "eval_fraction", "seed", "split_seed", "max_rows", "encoding",
    "max_length", "train_on", "objective", "beta", "ignore_columns", "metric", "max_new_tokens",
    "reward", "samples", *STORED_ONLY,
)
# A whole model has these built into its chat template, where they cannot read a row's columns.
FORMAT_SETTINGS = (
    "model", "revision", "tokenizer", "add_tokens", "system", "chat_template", "answer_after",
    "trust_special_tokens", *TEMPLATES,
)
# fmt: on
LARGEST_LOSS = 700  # Above this, the perplexity is beyond a float.
WORST_SHOWN = 5
LONGEST_TEXT = 200


def evaluate(given: Json, plugins: Plugins) -> None:
    run = past_run(given.get("adapter") or given.get("model"))
    if run and not given.get("data"):
        description, examples = rows_held_out(run, given, plugins)
        about = " that the run held out."
    else:
        description, examples = rows_of_data(run, given, plugins)
        about = overlap(run, given, plugins, examples)
    config = description.config
    path = predictions_path(config)
    scoring = plan_scoring(examples, description)
    micro_tokens = 0 if config.samples else tokens_in_a_pass(config, examples)
    reference = None
    if config.objective == "dpo":
        reference = reference_losses(run, description, examples, micro_tokens)
    loaded = load_model(description, max(examples.lengths()))
    tune_allocator(keep_freed=True)

    form = description.form
    lines: dict[int, Json] = {}  # one for each example
    for record in examples.records:
        question = question_of(record, form, description.max_length)
        answer = form.without_empty_block(question.reference)
        lines[id(record)] = {"prompt": question.prompt, "reference": answer, "loss": None}
    figures = {}
    if not config.samples:  # Prompts alone have no loss.
        figures = add_losses(loaded, examples, micro_tokens, reference, lines.values())
    # The first of a group stands for it.
    rows = [(first.place, lines[id(first)]) for first, *_ in examples.groups]
    if scoring:
        score(loaded, scoring, figures, rows)
    if path:
        write_file(path, "".join(json.dumps(line) + "\n" for line in lines.values()))

    tokens = examples.trained_tokens()
    if config.json:
        finite = {name: finite_or_none(value) for name, value in figures.items()}
        left_out = {"skipped_rows": examples.counts.skipped, "cut_rows": examples.counts.cut}
        print(json.dumps({**finite, "trained_tokens": tokens, **left_out}))
    else:
        print(figures_text(figures) + (f", over {tokens:,} trained tokens" if tokens else ""))
    worst = worst_rows(rows, first_metric(scoring))
    text = f"These are {len(examples):,} rows{about}\n{worst}"
    print(printable(text), file=sys.stderr if config.json else sys.stdout)
    if not scoring:
        note("A loss does not show whether answers are right. For that, add --metric exact.")


def add_losses(
    loaded: Loaded, examples: Examples, micro_tokens: int, reference: Any, lines: Iterable[Json]
) -> dict[str, float]:
    """Add each example's loss to its line, and return the figures of them all."""
    config = loaded.description.config
    objective = loaded.description.plugins.objective
    losses, hits, counts = example_sums(loaded.model, examples, micro_tokens).T  # each [examples]
    tokens = int(counts.sum())
    token_loss = losses.sum().item() / tokens
    if config.objective == "dpo":
        pair_loss, sums = pair_sums(-losses, -reference, config.beta)
        totals = {"loss": pair_loss, **sums}
        figures = {name: total.item() / len(examples) for name, total in totals.items()}
    elif objective:
        objective.start(loaded)
        figures = evaluate_means(loaded.model, objective, examples, micro_tokens)
    else:
        figures = {"loss": token_loss, "perplexity": math.exp(min(token_loss, LARGEST_LOSS))}
    if not (math.isfinite(figures["loss"]) and token_loss < LARGEST_LOSS):
        raise RunFailed("The loss is not finite: the model overflows. Try --dtype bf16 or fp32.")
    for line, loss in zip(lines, (losses / counts).tolist(), strict=True):
        line["loss"] = loss
    return figures | {"token_accuracy": hits.sum().item() / tokens}


def stored_settings(run: Json, wanted: Iterable[str]) -> Json:
    return {name: run["stored"][name] for name in wanted if name in run["stored"]}


def settings_to_read_with(run: Json, given: Json) -> Json:
    """Those that read rows as the run did. For a whole model, `model` is then its base."""
    stored = stored_settings(run, ROW_SETTINGS)
    not_for_reading = ["data", "max_rows"]
    if not given.get("adapter"):
        stored |= stored_settings(run, FORMAT_SETTINGS)
        not_for_reading.append("model")
    return stored | {name: given[name] for name in given if name not in not_for_reading}


def rows_held_out(run: Json, given: Json, plugins: Plugins) -> tuple[Description, Examples]:
    if not held_out_curves(run["history"]):
        raise InputError(f"The run in {run['folder']} held no rows out. Give some with --data.")
    try:
        config = resolve(settings_to_read_with(run, given))
        # An adapter has the format that its run chose. For a whole model, all files choose again.
        if config.adapter and config.eval_data:
            config = with_objective(config, plugins)
            files = open_files(config, plugins.objective, HELD_OUT)
            description = describe(config, plugins, [file.shape for file in files], run)
            held_out = examples_from(files, description, keeps_text=True)
        else:
            description, data = read_data(config, plugins, run, not config.adapter, keeps_text=True)
            held_out = data.held_out
    except InputError as error:
        raise InputError(
            f"{error}\nSo the run's rows cannot be read again. If a file has moved, correct it in "
            "the run's run.toml. Or give the rows to score with --data."
        ) from None
    if not run["data"]:
        note("Warning: the run's checkpoint is gone, so nothing shows that its rows are the same.")
    try:
        check_rows(run, {"held-out": held_out.fingerprint()}, held_out)
    except InputError:
        raise InputError(
            f"These are not the rows that the run in {run['folder']} held out. Its data has "
            "changed, or a flag or a missing plug-in gives other tokens. Undo that, or give the "
            "rows to score with --data."
        ) from None
    chose("scoring", "the run's held-out rows", "as there is no --data")
    if not config.adapter:
        model = describe(resolve(stored_settings(run, ROW_SETTINGS) | given), plugins)
        description = replace(model, form=description.form)
    return description, held_out.subset(range(len(held_out))[: given.get("max_rows")])


def rows_of_data(run: Json | None, given: Json, plugins: Plugins) -> tuple[Description, Examples]:
    if run and run["stored"].get("objective") == "dpo":
        # Rows of pairs are scored as the run scored them. Other rows are plain answers.
        as_pairs = stored_settings(run, ("objective", "beta")) | given
        with suppress(InputError), redirect_stderr(io.StringIO()):
            open_files(resolve(as_pairs), None, TO_SCORE)
            given = as_pairs
    if run and run["stored"].get("samples") and "objective" not in given:
        given = stored_settings(run, ("objective", "reward", "max_new_tokens")) | given
    config = with_objective(resolve(given), plugins)
    files = open_files(config, plugins.objective, TO_SCORE)
    shapes = [file.shape for file in files]
    if run and all(shape.text for shape in shapes):  # It is divided as the run's text was.
        config = replace(config, max_length=config.max_length or run["stored"].get("max_length"))
    description = describe(with_metric(config, plugins, shapes), plugins, shapes)
    return description, examples_from(files, description, config.max_rows, keeps_text=True)


def overlap(run: Json | None, given: Json, plugins: Plugins, examples: Examples) -> str:
    """How many of `examples` are in the run's training data, as the end of a sentence."""
    if not run:
        return ". With no run's folder, nothing shows whether they were trained on."
    note("The run's own data is read too, to see which of these rows it trained on.")
    place: Json = {name: given[name] for name in ("adapter", "model", "revision") if name in given}
    # What is said of the run's rows would read as if of these.
    with suppress(InputError), redirect_stderr(io.StringIO()):
        config = resolve(settings_to_read_with(run, place))
        _, data = read_data(config, plugins, run, training=not config.adapter)
        if data.training.fingerprint() == run["data"].get("training"):
            return (
                f", of which {examples.count_among(data.training):,} are in the run's own training "
                "data. Such rows say little about new ones."
            )
    return ", of which an unknown number were trained on: the run's data has changed or moved."


def predictions_path(config: Config) -> Path | None:
    if config.predictions is None:
        return None
    if absolute(config.predictions) in map(absolute, config.data + config.eval_data):
        raise InputError(f"--predictions {config.predictions} is the data. Give another name.")
    return claim_file(config.predictions, "--predictions", config.overwrite)


def tokens_in_a_pass(config: Config, examples: Examples) -> int:
    if isinstance(config.micro_tokens, int):
        return config.micro_tokens
    usual = BEST_PASS["cpu"] if "cpu" in (config.device, best_kind()) else 4096
    # A long shared prefix is worth a larger pass, but with no memory plan, only up to two rows.
    useful = largest_useful_pass([list(islice(examples, 64))], usual)
    micro_tokens = min(useful, max(usual, 2 * max(examples.lengths())))
    chose("micro-tokens", micro_tokens, "a good size for this device and these rows")
    return micro_tokens


def reference_losses(
    run: Json | None, scored: Description, examples: Examples, micro_tokens: int
) -> Tensor:
    """DPO's reference is the model as its run started. It is freed before the trained one loads."""
    config = scored.config
    start = replace(config, adapter=None, chat_template="none")
    if config.adapter and scored.brings_tokenizer:
        start = replace(start, tokenizer=config.tokenizer or config.adapter)
    if run:
        wanted = ["adapter"]
        if not config.adapter:
            wanted += ["model", "revision", "tokenizer", "add_tokens", "quant"]
        start = replace(start, **stored_settings(run, wanted))
    reason = "the model as the run started" if run else "no run shows another start"
    chose("reference", start.adapter or start.model, reason)
    try:
        model = load_model(describe(start, scored.plugins), max(examples.lengths())).model
    except InputError as error:
        raise InputError(
            f"{error}\nThat is DPO's reference. If it has moved, correct it in the run's run.toml."
        ) from None
    if run and start.adapter:  # That adapter may have been trained further since.
        fingerprints = adapter_fingerprints(Path(start.adapter), model.EMBEDDING)
        check_adapter(run, fingerprints, bool(run["start_weights"]))
        for name, tensor in changing_weights(model).items():
            saved = run["start_weights"].get(name, tensor)
            if saved.shape == tensor.shape:
                tensor.data.copy_(saved)
    return example_sums(model, examples, micro_tokens)[:, 0]


def score(loaded: Loaded, scoring: Scoring, figures: Json, rows: list[tuple[str, Json]]) -> None:
    """Add each metric's score to the `figures`, and each response and its scores to its line."""
    config = loaded.description.config
    answers = add_scores(figures, loaded, scoring)
    unfinished = sum(not completion.ended for _, completion in answers)
    if unfinished:
        note(f"{unfinished:,} of the answers did not end within {scoring.max_new_tokens} tokens.")
    for (_, line), (answer, completion) in zip(rows, answers, strict=True):
        line["response"] = completion.text
        for name, metric in scoring.metrics.items():
            line[name] = None
            # A user's function may be slow, so it sees single rows only if they are written.
            if config.predictions or metric in (mean_reward, *BUILT_IN.values()):
                with suppress(ArithmeticError, ValueError):  # A correlation needs several rows.
                    line[name] = finite_or_none(metric([answer]))


def worst_rows(rows: list[tuple[str, Json]], metric: str | None) -> str:
    """The lowest scores, and among equals the highest losses. A row is a place and its line."""
    ranked = sorted(rows, key=lambda row: (row[1].get(str(metric)) or 0, -(row[1]["loss"] or 0)))
    text = [f"The worst rows, by {metric or 'loss'}. Check that their references are right:"]
    for place, line in ranked[:WORST_SHOWN]:
        text.append(place)
        for key, value in line.items():
            shown = f"{value:.3g}" if isinstance(value, float) else shortened(repr(value))
            if value is not None:  # A prompt alone has no loss.
                text.append(f"  {key:<11}{shown}")
    return "\n".join(text)


def shortened(text: str) -> str:
    half = LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]} [...] {text[-half:]}"
