import random
from dataclasses import replace

import pytest
import tiny

from minilora.core.batch import Example, make_batch
from minilora.training.passes import largest_useful_pass, slots_in, split_into_passes
from minilora.training.schedule import Hyperparameters, learning_rate, step_groups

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
    first = [index for step in (1, 2, 3) for index in step_groups(range(10), HYPER, step)]
    second = [index for step in (4, 5, 6) for index in step_groups(range(10), HYPER, step)]
    assert sorted(first) == sorted(second) == list(range(10)) != first != second
    assert step_groups(range(10), replace(HYPER, shuffle=False), 6) == [8, 9]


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
        slots = len(make_batch([example for group in one_pass for example in group]).ids)
        assert len(one_pass) == 1 or slots <= budget
        assert slots <= slots_in(one_pass)


def after(prompt, count, own=20):
    rows = [prompt + [1000 + row] * own for row in range(count)]
    return [[Example(ids, [False] * len(prompt) + [True] * own)] for ids in rows]


def test_a_shared_prompt_counts_once_and_passes_are_cut_between_prompts():
    first, second = after([1] * 600, 12), after([2] * 300, 4)
    mixed = random.Random(0).sample(first + second, 16)
    assert split_into_passes(mixed, 1024) == [first, second]
    assert [slots_in(first), slots_in(second)] == [600 + 12 * 19, 300 + 4 * 19]


def test_passes_with_nothing_to_share_come_out_alike():
    groups = [[Example([row] * 101, [False] + [True] * 100)] for row in range(12)]
    assert [len(one) for one in split_into_passes(groups, 1024)] == [6, 6]


@pytest.mark.parametrize(("prompt", "size"), [(30, 1024), (900, 2048), (3000, 4096)])
def test_only_a_long_prompt_is_worth_a_larger_pass(prompt, size):
    assert largest_useful_pass([after([1] * prompt, 16, own=50)], 1024) == size
