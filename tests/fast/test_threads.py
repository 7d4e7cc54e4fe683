"""Two rows at once, against the same rows in one pass."""

import random
import threading

import pytest
import tiny
import torch

import minilora
from minilora.core.adapt import trainable
from minilora.fast import threads
from minilora.training.objective import Objective

TEXT = {"data": "text.txt", "max_length": 256, "batch_size": 5, "steps": 3}
SAID = "half for each of two rows"


@pytest.fixture(autouse=True)
def two_threads(tmp_path):
    rng = random.Random(0)
    (tmp_path / "text.txt").write_text("".join(rng.choices("qwxz", k=255 * 30)))
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)


@pytest.fixture
def adapted(model, tmp_path):
    tiny.peft_adapter(tmp_path / "adapter", model())
    return lambda **settings: tiny.ours(adapter=tmp_path / "adapter", **settings).train()


@pytest.mark.parametrize("quant", ["none", "nf4", "int8"])
@pytest.mark.parametrize("rows", [1, 2, 3])
def test_the_loss_and_the_scaled_gradients_are_those_of_one_pass(adapted, quant, rows):
    model = adapted(quant=quant)
    batch = minilora.make_batch(tiny.random_examples(random.Random(1), 3)[:rows])
    results = []
    for objective in (threads.TwoAtOnce(), Objective()):
        model.zero_grad()
        for scale in (0.3, 2):  # The second pass adds to the first.
            loss = objective.loss(model, batch)
            (loss * scale).backward()
        results.append([loss, *(param.grad for param in trainable(model).values())])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("in_helper", [False, True])
def test_an_error_in_either_thread_comes_out_once_both_have_stopped(
    adapted, monkeypatch, in_helper
):
    failed, finished = threading.Event(), []

    def losses(model, batch):
        if (threading.current_thread() is not threading.main_thread()) == in_helper:
            failed.set()
            raise MemoryError
        assert failed.wait(10)
        result = minilora.token_losses(model, batch)
        finished.append(torch.get_num_threads())
        return result

    monkeypatch.setattr("minilora.training.objective.token_losses", losses)
    batch = minilora.make_batch(tiny.random_examples(random.Random(1), 2)[:2])
    with pytest.raises(MemoryError):
        threads.TwoAtOnce().loss(adapted(), batch)
    assert finished == [1]


def test_a_run_on_plain_text_learns_the_same_and_resumes_exactly(train, at_step):
    usual = TEXT | {"eval_fraction": 0.1}
    alone = train(micro_tokens=256, **usual)
    assert SAID not in train.last.err
    whole = train(**usual)
    assert SAID in train.last.err
    for key in ("loss", "grad_norm", "eval_loss"):
        assert tiny.losses(whole, key) == pytest.approx(tiny.losses(alone, key), rel=1e-4)
    at_step(2, tiny.stop)
    broken = train(status=1, **usual)
    train(output=broken, resume=True, **usual)
    assert SAID in train.last.err
    tiny.assert_same_run(whole, broken)


@pytest.mark.parametrize(
    "flags",
    [
        {"dropout": 0.1},
        {"checkpointing": "on"},
        {"unfreeze": "norm"},
        {"batch_size": 1},
        {"dtype": "bf16"},
        {"plugins": {"objective": type("Own", (Objective,), {})()}},
        {"data": None},
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_other_runs_keep_to_one_thread_of_python(train, flags):
    train(dry_run=True, **TEXT | flags)
    assert SAID not in train.last.err
