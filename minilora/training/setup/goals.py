"""The options that say what a run aims at: its objective, its metrics, and a rate to get there."""

import math
from dataclasses import replace

from minilora.data.dialects import Shape
from minilora.data.examples import Examples
from minilora.errors import InputError
from minilora.loading.description import Description
from minilora.loading.format import row_templates
from minilora.options.config import Config
from minilora.system.messages import chose, note
from minilora.training.dpo import DPO
from minilora.training.metrics import Metric, choose_metrics
from minilora.training.plugins import Plugins
from minilora.training.schedule import RULE_ALPHA, rate_for_width
from minilora.training.scoring import Scoring, plan_scoring, questions_of


def with_objective(plugins: Plugins, config: Config) -> Plugins:
    """`plugins`, with the built-in objective that --objective names."""
    if config.objective == "sft":
        if config.beta != Config.beta:
            note("Warning: --beta is not used without --objective dpo.")
        return plugins
    if plugins.has_objective:
        raise InputError("--objective dpo is set, but a plug-in is the objective. Drop one.")
    if config.text_template:
        raise InputError(
            "--objective dpo needs a prompt and two answers, and --text-template makes one text "
            "of a row. Drop it, or if an adapter brings it, give it an empty text."
        )
    if not config.data:
        raise InputError(
            "--objective dpo needs rows with `chosen` and `rejected`, and the bundled sample has "
            "none. Give them with --data."
        )
    chose("objective", f"dpo, beta {config.beta:g}", "its reference is the model as the run starts")
    return replace(plugins, objective=DPO(config.beta, row_templates(config)))


def with_metric(config: Config, plugins: Plugins, shapes: list[Shape]) -> Config:
    """A label is right or wrong, so labelled text is scored even if no metric is asked for."""
    if config.metric is not None:
        return config
    are_labelled = all(shape.prompt == "text" for shape in shapes)
    if are_labelled and not plugins.metric and not plugins.has_objective:
        chose("score", "exact", "the answers are labels, so any that are held out are scored")
        return replace(config, metric=("exact",))
    return replace(config, metric=())


def metrics_of(plugins: Plugins, config: Config) -> list[Metric]:
    return choose_metrics([*plugins.metric, *(config.metric or ())])


def held_out_scoring(
    metrics: list[Metric], held_out: Examples, description: Description
) -> Scoring | None:
    config = description.config
    if not metrics:
        if config.max_new_tokens:
            note("--max-new-tokens is not used, since there is no --metric.")
        return None
    if not len(held_out):
        raise InputError(
            "A metric scores held-out rows, and this run has none. Give --eval-data or an "
            "--eval-fraction above 0, or drop the metric."
        )
    questions = questions_of(held_out, description.form, description.max_length)
    # The first of a group stands for it. For DPO, that is the chosen answer.
    first_ones = [questions[index] for index in held_out.group_bounds[:-1]]
    return plan_scoring(
        first_ones, metrics, description.form, description.max_length, config.max_new_tokens
    )


def with_rate(description: Description) -> Config:
    """It turns --lr auto into a number, which is what the run records."""
    config = description.config
    if config.lr != "auto":
        return config
    width = description.stored.sizes.hidden
    lr = rate_for_width(width)
    reason = f"5e-4 × (2000 / {width}) ^ 0.781 for the model's width, and at least 4e-4"
    if config.objective == "dpo":
        lr = 2e-4
        reason = "2e-4 for DPO, whose answers ramble at higher rates"
    if "none" in config.targets:
        lr /= 10
        reason += "; a tenth of that, as whole weights need less"
    elif config.alpha > RULE_ALPHA:
        lr *= RULE_ALPHA / config.alpha
        reason += (
            f"; times {RULE_ALPHA} / {config.alpha:g}, as a higher alpha acts like a higher rate"
        )
    if config.optimizer.startswith("lion"):
        lr /= 5
        reason += "; a fifth of that, as Lion's steps are larger than Adam's"
    chose("lr", f"{lr:.2g}", reason)
    return replace(config, lr=lr)


def with_epochs(config: Config, groups: int) -> Config:
    """One pass over a small file is too few steps to learn it. Many learn it by heart."""
    if config.epochs or config.steps:
        return config
    epochs = min(3, math.ceil(60 / math.ceil(groups / config.batch_size)))
    reason = "the fewest that make 60 steps, and at most 3"
    if config.objective == "dpo":
        epochs, reason = 1, "DPO soon overfits its pairs"
    chose("epochs", epochs, reason)
    return replace(config, epochs=epochs)
