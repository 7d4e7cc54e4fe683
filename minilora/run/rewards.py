"""The reward of each answer: by the user's function, or by a comparison with the row's own."""

import math
from contextlib import suppress
from copy import deepcopy
from typing import Any

from minilora.data.examples import Question
from minilora.data.rows import listed
from minilora.errors import InputError
from minilora.run.loaded import Loaded
from minilora.run.log import curve, last_step
from minilora.run.metrics import has_same_number, is_exact
from minilora.system.disk import Json
from minilora.training.objective import Sample

TIED_STEPS = 10  # how many, from the start, show that a reward teaches nothing


class RewardFailed(InputError):
    """It comes between two steps, so the run can still be saved."""


def rewards_of(loaded: Loaded, questions: list[Question], answers: list[Sample]) -> list[Any]:
    """A user's function may be slow or random, so only the first process calls it."""
    pairs = zip(questions, answers, strict=True)
    world = loaded.world
    return world.from_first([reward_of(loaded, *pair) for pair in pairs if world.first])


def reward_of(loaded: Loaded, question: Question, answer: Sample) -> float:
    description = loaded.description
    function = description.plugins.reward
    if not function:
        is_right = is_exact if description.config.reward == "exact" else has_same_number
        reference = description.form.final_answer(question.reference)
        return float(answer.ended and is_right(loaded.final_answer(answer), reference))

    row: Any = question.row
    where = f"{question.place}: for the answer {answer.text!r:.300}, the reward"
    try:
        reward = function(answer.text, deepcopy(dict(row)), answer.ended)  # It may change that.
    except Exception as error:
        raise RewardFailed(
            f"{where} raised {error!r:.300}. The row has {listed(row)}. Mend the reward."
        ) from error
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        if math.isfinite(reward):
            return float(reward)
    # One NaN would spoil the advantages of its whole group.
    raise RewardFailed(f"{where} gave {reward!r:.300}. Make it a finite number for any answer.")


def check_learning(history: list[Json]) -> None:
    """Groups that are tied only later on are no fault: the task may well have been learnt."""
    is_due = last_step(history) == TIED_STEPS
    if is_due and {share for _, share in curve(history, "tied_groups")} == {1}:
        raise InputError(
            f"Nothing is being learnt: for {TIED_STEPS} steps every group was tied, as all "
            "answers to a prompt got the same reward. Check the reward on a few answers. If it is "
            "never earned, give part of it for a near miss, raise --max-new-tokens or --samples, "
            "or start from a better model. If it always is, use harder prompts."
        )
