"""Which examples and which rate each step gets. Both are pure functions of the step's number."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Hyperparameters:
    steps: int
    batch_size: int
    lr: float  # the peak rate
    warmup: float = 0  # a number of steps, or below 1 a share of them
    decay: str = "constant"  # or cosine, or linear
    clip: float = 1  # the largest gradient norm; 0 turns clipping off
    seed: int = 0
    shuffle: bool = False


def learning_rate(hyper: Hyperparameters, peak: float, step: int) -> float:
    """Steps count from 1. The rate is never 0, so even a run of one step learns."""
    warmup_steps = hyper.warmup
    if hyper.warmup < 1:
        warmup_steps = round_up(hyper.warmup * hyper.steps)
    # Adam's first estimates of a gradient's size are poor, so the first steps are kept small.
    if step <= warmup_steps:
        return peak * step / warmup_steps
    done = (step - 1 - warmup_steps) / (hyper.steps - warmup_steps)
    if hyper.decay == "cosine":
        return peak * (1 + math.cos(math.pi * done)) / 2
    if hyper.decay == "linear":
        return peak * (1 - done)
    return peak


def round_up(value: float) -> int:
    """In floating point 0.07 * 100 is a hair above 7, and that must not become 8."""
    return math.ceil(round(value, 9))


def step_groups(data: Sequence[T], hyper: Hyperparameters, step: int) -> list[T]:
    """The examples that a step takes. The last step of an epoch may be short."""
    steps_per_epoch = math.ceil(len(data) / hyper.batch_size)
    epoch, step_in_epoch = divmod(step - 1, steps_per_epoch)
    order = epoch_order(len(data), hyper.seed, hyper.shuffle, epoch)
    start = step_in_epoch * hyper.batch_size
    return [data[index] for index in order[start : start + hyper.batch_size]]


@lru_cache(maxsize=1)
def epoch_order(count: int, seed: int, shuffle: bool, epoch: int) -> list[int]:
    order = list(range(count))
    if shuffle:
        random.Random(f"{seed} {epoch}").shuffle(order)
    return order
