import math
import random

import pytest
from minilora.training.diagnosis import diagnose


def history(training, held_out=None, steps=200, every=20, noise=0.1, seed=0, score=None):
    """Each curve is a function of the share of the run that is done."""
    rng = random.Random(seed)
    records = []
    for step in range(steps + 1):
        done = step / steps
        if step:
            records.append({"step": step, "loss": training(done) * rng.gauss(1, noise)})
        if held_out and (step % every == 0 or step == steps):
            records.append({"step": step, "eval_loss": held_out(done)})
            records[-1] |= {"eval_exact": score(done)} if score else {}
    return records


def settling(done):
    return 1 + 2 * math.exp(-20 * done)


def falling(done):
    return 3 - 2 * done


def memorising(done):
    return 2 * math.exp(-5 * done)


def rebounding(done):
    return settling(done) + done


def blowing_up(done):
    return settling(done) + 5 * (done > 0.5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("curves", "options", "said"),
    [
        ((settling, settling), {}, None),
        ((settling,), {}, None),
        ((memorising, settling), {}, None),
        ((falling, falling), {}, "still improving"),
        ((falling,), {}, "still improving"),
        ((falling, falling), {"steps": 12, "noise": 0.02}, "still improving"),
        ((memorising, rebounding), {}, "overfitted"),
        ((memorising, lambda done: 2 + done), {"steps": 12}, "overfitted"),
        ((blowing_up, blowing_up), {}, "diverged"),
        ((blowing_up,), {}, "diverged"),
        ((lambda done: settling(done) + 9 * (0.1 < done < 0.15), settling), {}, "diverged"),
        ((lambda done: 3 + 9 * (done > 0.2), lambda done: 3 + 9 * done), {"steps": 6}, "diverged"),
        ((settling, settling), {"steps": 1}, None),
    ],
)
def test_each_kind_of_curve_gets_its_line(curves, options, said, seed):
    line = diagnose(history(*curves, seed=seed, **options), None)
    assert line is None if said is None else said in line and "\n" not in line and "--" in line


def test_a_rising_loss_is_no_overfit_while_the_score_still_rises():
    records = history(memorising, rebounding, score=lambda done: done)
    assert diagnose(records, "exact") is None


def test_real_runs_say_it(train):
    start = train(steps=9, schedule="constant", eval_fraction=0.25)
    assert "still improving" in train.last.err
    train(adapter=start, steps=9, lr=3, eval_fraction=0.25, warmup=0)
    assert "diverged" in train.last.err and "--lr auto" in train.last.err
