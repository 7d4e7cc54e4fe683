"""A run's history is the lines of its metrics.jsonl: a record of each step and each evaluation."""

import math
from typing import NamedTuple

from minilora.system.disk import Json

SHARES = ("exact", "number", "reward_accuracy", "token_accuracy")  # They run from 0 to 1.


class Point(NamedTuple):
    step: int
    value: float


class Evaluation(NamedTuple):
    step: int
    loss: float
    score: float | None = None  # by the run's first metric

    @property
    def merit(self) -> tuple[float, float]:
        """The higher score is better. With equal scores, or none, the lower loss is."""
        return -math.inf if self.score is None else self.score, -self.loss


def curve(history: list[Json], key: str) -> list[Point]:
    return [Point(record["step"], record[key]) for record in history if record.get(key) is not None]


def evaluations(history: list[Json], metric: str | None) -> list[Evaluation]:
    found = []
    for record in history:
        if record.get("eval_loss") is not None:
            score = record.get(f"eval_{metric}") if metric else None
            found.append(Evaluation(record["step"], record["eval_loss"], score))
    return found


def best_evaluation(history: list[Json], metric: str | None) -> Evaluation:
    """Of several that are equally good, it is the first."""
    return max(evaluations(history, metric), key=lambda evaluation: evaluation.merit)


def ends_in_evaluation(history: list[Json]) -> bool:
    return bool(history) and "eval_loss" in history[-1]


def held_out_curves(history: list[Json]) -> dict[str, list[Point]]:
    """The loss, and then each further figure of the objective and each metric."""
    keys = dict.fromkeys(key for record in history for key in record if key.startswith("eval_"))
    curves = {key.removeprefix("eval_"): curve(history, key) for key in keys}
    return {name: points for name, points in curves.items() if points}


def skipped_steps(history: list[Json]) -> int:
    return sum("skipped" in record for record in history)


def shown(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    if name in SHARES and 0 <= value <= 1:
        return f"{value:.1%}"
    digits = {"bleu": 1, "perplexity": 2}.get(name, 4)
    return f"{value:,.{digits}f}"
