"""A run's history is the lines of its metrics.jsonl: a record of each step and each evaluation."""

from typing import NamedTuple

from minilora.system.disk import Json


class Point(NamedTuple):
    step: int
    value: float


def curve(history: list[Json], key: str) -> list[Point]:
    return [Point(record["step"], record[key]) for record in history if record.get(key) is not None]


def best_evaluation(history: list[Json]) -> Point:
    """The first step with the lowest held-out loss."""
    return min(curve(history, "eval_loss"), key=lambda point: point.value)


def ends_in_evaluation(history: list[Json]) -> bool:
    return bool(history) and "eval_loss" in history[-1]
