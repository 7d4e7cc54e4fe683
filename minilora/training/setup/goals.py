"""The options that say what a run aims at: its objective, its metrics, and a rate to get there."""

from dataclasses import replace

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


def metrics_of(plugins: Plugins, config: Config) -> list[Metric]:
    return choose_metrics([*plugins.metric, *config.metric])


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


def automatic_rate(description: Description) -> tuple[float, str]:
    width = description.stored.sizes.hidden
    reason = f"5e-4 × (2000 / {width}) ^ 0.781, a rule for LoRA by the model's width"
    if "none" in description.config.targets:
        return rate_for_width(width) / 10, f"a tenth of {reason}, as whole weights need less"
    return rate_for_width(width), reason


def with_rate(description: Description) -> Description:
    """It turns --lr auto into a number, which is what the run records."""
    config = description.config
    if config.lr != "auto":
        return description
    lr, reason = automatic_rate(description)
    chose("lr", f"{lr:.2g}", reason)
    if "none" not in config.targets and config.alpha != RULE_ALPHA:
        note(f"That rule is for --alpha {RULE_ALPHA}. A higher one acts like a higher rate.")
    if config.optimizer.startswith("lion"):
        note("That rule is for AdamW. Lion usually needs a third to a tenth of its rate.")
    return replace(description, config=replace(config, lr=lr))
