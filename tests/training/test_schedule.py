import random
from dataclasses import replace

import pytest
import tiny

from minilora.training.passes import split_into_passes, tokens_in
from minilora.training.schedule import Hyperparameters, learning_rate, step_indices

HYPER = Hyperparameters(6, 4, lr=9, warmup=0, decay="cosine", clip=1, seed=0, shuffle=True)


@pytest.mark.parametrize(
    ("decay", "warmup", "expected"),
    [
        ("constant", 2, [0.5, 1, 1, 1, 1, 1]),
        ("linear", 0.3, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", 3, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_schedules(decay, warmup, expected):
    hyper = replace(HYPER, decay=decay, warmup=warmup)
    assert [learning_rate(hyper, 1, step) for step in range(1, 7)] == pytest.approx(expected)


def test_each_epoch_is_another_order_of_all_rows():
    first = [index for step in (1, 2, 3) for index in step_indices(HYPER, 10, step)]
    second = [index for step in (4, 5, 6) for index in step_indices(HYPER, 10, step)]
    assert sorted(first) == sorted(second) == list(range(10)) != first != second
    assert step_indices(replace(HYPER, shuffle=False), 10, 6) == [8, 9]


@pytest.mark.parametrize("seed", range(20))
def test_passes_keep_every_group_whole_and_stay_within_their_budget(seed):
    rng = random.Random(seed)
    examples = tiny.random_examples(rng, rng.randint(1, 9))
    size = rng.randint(1, 3)
    groups = [examples[start : start + size] for start in range(0, len(examples), size)]
    budget = rng.randint(1, 200)
    passes = split_into_passes(groups, budget)
    assert sorted(group for one_pass in passes for group in one_pass) == sorted(groups)
    for one_pass in passes:
        assert len(one_pass) == 1 or sum(map(tokens_in, one_pass)) <= budget
