"""The fast path against a plain one: transformers and PEFT, a row at a time, with full logits."""

import random

import pytest
import tiny
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from minilora.core.adapt import add_lora, trainable
from minilora.core.batch import Example, make_batch
from minilora.core.loss import token_losses
from minilora.models.tokens import train_tokens
from minilora.training.loop import TrainState, train_step
from minilora.training.objective import Objective
from minilora.training.optimizer import make_optimizer
from minilora.training.schedule import Hyperparameters

OTHER_VARIANTS = ["opt", "llama", "falcon", "falcon-rw", "qwen2-window", "qwen3"]


def state_for(model, micro_tokens=10**6, lr=0.0):
    return TrainState(model, make_optimizer(trainable(model).values(), lr), micro_tokens)


def one_step(state, examples, seed=0):
    """A step on all of `examples`, with no clipping."""
    hyper = Hyperparameters(100, len(examples), 1, clip=0, seed=seed)
    return train_step(state, [[example] for example in examples], hyper, Objective())


def gradients(model, examples, micro_tokens, seed=0):
    record = one_step(state_for(model, micro_tokens), examples, seed=seed)
    grads = {name: param.grad for name, param in trainable(model).items()}
    return torch.tensor(record["loss"]), grads


@pytest.mark.parametrize(
    "variant", tiny.first_quick(["mistral", *OTHER_VARIANTS, "opt-post-norm", "falcon-40b"], 3)
)
@pytest.mark.parametrize("seed", tiny.first_quick(range(3)))
def test_sharing_splitting_and_checkpointing_leave_gradients_alone(model, tmp_path, variant, seed):
    rng = random.Random(seed)
    examples = tiny.random_examples(rng, rng.randint(1, 6))
    reference = tiny.peft_adapter(tmp_path, model(variant))
    (expected_loss := tiny.their_loss(reference, examples)).backward()
    expected = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): param.grad
        for name, param in trainable(reference).items()
    }
    ours = tiny.ours(adapter=tmp_path)
    for micro_tokens in (1, rng.randint(30, 150), 10**6):  # with 1, nothing is shared
        for ours.checkpointing in (False, 0.5, True):
            loss, found = gradients(ours, examples, micro_tokens)
            torch.testing.assert_close(loss, expected_loss.detach(), rtol=1e-5, atol=0)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=5e-6)


@pytest.mark.parametrize(
    "variant", tiny.first_quick(["qwen2-window", "mistral", "falcon-rw", "opt", "llama"], 2)
)
def test_a_long_shared_prefix_leaves_gradients_alone(model, tmp_path, variant):
    tiny.peft_adapter(tmp_path, model(variant))
    ours = tiny.ours(adapter=tmp_path)
    prefix = tiny.random_ids(140)
    examples = []
    for ids, trained in tiny.random_examples(random.Random(0), 3):
        examples.append(Example(prefix + ids, [False] * 130 + [True] * 10 + trained))
    assert make_batch(examples).rows.mostly_shared
    expected = gradients(ours, examples, 1)
    torch.testing.assert_close(gradients(ours, examples, 10**6), expected, atol=1e-5, rtol=1e-4)


def test_checkpointing_replays_dropout(model, tmp_path):
    tiny.peft_adapter(tmp_path, model())
    ours, found = tiny.ours(adapter=tmp_path, dropout=0.5), []
    for seed, ours.checkpointing in ((0, False), (0, True), (1, True)):
        found.append(gradients(ours, tiny.random_examples(random.Random(0), 3), 100, seed))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=1e-6)
    assert found[1][0] != found[2][0]


@pytest.mark.parametrize("variant", ["opt", "mistral", "falcon-rw"])
def test_editing_one_row_leaves_its_neighbour_alone(model, variant):
    ours, mask = tiny.ours(model(variant)), [False] + [True] * 29
    a, other_a, b = (Example(tiny.random_ids(30, seed), mask) for seed in range(3))
    first, second = (token_losses(ours, make_batch([row, b])) for row in (a, other_a))
    assert torch.equal(first[29:], second[29:]) and not torch.equal(first[:29], second[:29])


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_only_fp16_is_scaled_and_what_it_trains_is_fp32(model, dtype):
    add_lora(ours := tiny.ours(model(), dtype=dtype))
    state = state_for(ours)
    assert state.scaler.is_enabled() == (dtype == "fp16")
    assert {param.dtype for param in state.params} == {torch.float32}


def test_an_fp16_overflow_changes_nothing_and_lowers_the_scale(model, tmp_path):
    tiny.peft_adapter(tmp_path, model())
    state = state_for(tiny.ours(adapter=tmp_path, dtype="fp16"), lr=0.1)
    state.scaler.update(2.0**40)
    before = [param.clone() for param in state.params]
    examples = tiny.random_examples(random.Random(0), 2)
    record = one_step(state, examples)
    assert record["skipped"] is True and record["grad_norm"] is None and record["loss"] > 0
    assert all(map(torch.equal, before, state.params)) and not state.optimizer.state
    assert state.scaler.get_scale() == 2.0**39
    state.scaler.update(256.0)
    assert "skipped" not in one_step(state, examples) and state.step == 2
    moments = [t for moments in state.optimizer.state.values() for t in moments.values()]
    assert {tensor.dtype for tensor in moments} == {torch.float32}


class Cramped(Objective):
    """Memory runs out in every pass that `fits` does not allow."""

    def __init__(self, fits):
        self.fits = fits
        self.passes = 0

    def loss(self, model, batch):
        self.passes += 1
        if not self.fits(self.passes, model, batch):
            torch.empty(2**60, dtype=torch.uint8)
        return super().loss(model, batch)


def test_a_step_that_runs_out_of_memory_is_redone_in_smaller_pieces(train):
    def fits(number, model, batch):  # The first pass fits, so there are gradients to throw away.
        return number == 1 or (len(batch.counts) == 1 and model.checkpointing)

    flags = {"micro_tokens": 120, "steps": 2}
    ample = train(**flags)
    tight = train(plugins={"objective": Cramped(fits)}, **flags)
    for key in ("loss", "grad_norm"):
        assert tiny.losses(tight, key) == pytest.approx(tiny.losses(ample, key), rel=1e-4)
    assert "redone in passes of" in train.last.err and "with checkpointing" in train.last.err


def test_when_even_that_fails_the_run_says_what_to_try(train):
    train(plugins={"objective": Cramped(lambda *_: False)}, status=1)
    message = train.last.err.rpartition("minilora: ")[2]
    assert message.startswith("Out of memory") and "--max-length" in message


@pytest.mark.parametrize("variant", tiny.first_quick(["mistral", *OTHER_VARIANTS]))
@pytest.mark.parametrize("quant", tiny.first_quick(["none", "nf4", "int8", "w8a8"], 2))
def test_a_pass_makes_no_tensor_on_the_cpu_and_never_waits_for_the_device(model, variant, quant):
    """Fake tensors refuse to mix devices, and have no values for the host to read."""
    ours = tiny.ours(model(variant), quant=quant, dtype="fp16")
    add_lora(ours, dropout=0.1)
    train_tokens(ours, [3, 4] * (quant == "none"), torch.float32)
    ours.to("meta").checkpointing = quant == "nf4"
    examples = tiny.random_examples(random.Random(0), 3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = token_losses(ours.train(), make_batch(examples, "meta")).sum()
        found = torch.autograd.grad(loss, list(trainable(ours).values()))
    assert {(grad.device.type, grad.dtype) for grad in found} == {("meta", torch.float32)}
