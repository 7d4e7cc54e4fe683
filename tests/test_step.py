"""The fast path against a plain one: transformers and PEFT, a row at a time, with full logits."""

import random

import pytest
import tiny
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from minilora import step
from minilora.config import Config
from minilora.data.batches import make_batch
from minilora.data.examples import Example
from minilora.distributed import World
from minilora.lora import add_lora
from minilora.messages import RunFailed
from minilora.models.trainable import train_rows, trainable
from minilora.optim import make_optimizer


def learner_for(model, micro_tokens=10**6, scale=None):
    params = list(trainable(model).values())
    for param in params:
        param.data = param.data.float()
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    optimizer = make_optimizer(params, Config())
    return step.Learner(model.train(), params, optimizer, scaler, micro_tokens, World())


def gradients(model, examples, micro_tokens):
    count = sum(sum(example.trained) for example in examples)
    loss = step.accumulate(learner_for(model, micro_tokens), examples, count)
    return loss, {name: param.grad for name, param in trainable(model).items()}


@pytest.mark.parametrize("variant", [*tiny.FAMILIES, "opt-post-norm", "falcon-40b", "falcon-rw"])
@pytest.mark.parametrize("seed", range(3))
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
        for ours.checkpointing in (False, True):
            loss, found = gradients(ours, examples, micro_tokens)
            torch.testing.assert_close(loss, expected_loss.detach(), rtol=1e-5, atol=0)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=5e-6)


def test_checkpointing_replays_dropout(model, tmp_path):
    tiny.peft_adapter(tmp_path, model())
    ours, found = tiny.ours(adapter=tmp_path, dropout=0.5), []
    for seed, ours.checkpointing in ((0, False), (0, True), (1, True)):
        torch.manual_seed(seed)
        found.append(gradients(ours, tiny.random_examples(random.Random(0), 3), 100))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=1e-6)
    assert found[1][0] != found[2][0]


@pytest.mark.parametrize("variant", ["opt", "mistral", "falcon-rw"])
def test_editing_one_row_leaves_its_neighbour_alone(model, variant):
    ours, mask = tiny.ours(model(variant)), [False] + [True] * 29
    a, other_a, b = (Example(tiny.random_ids(30, seed), mask) for seed in range(3))
    first, second = (step.token_losses(ours, make_batch([row, b])) for row in (a, other_a))
    assert torch.equal(first[29:], second[29:]) and not torch.equal(first[:29], second[:29])


def test_an_fp16_overflow_changes_nothing_and_lowers_the_scale(model, tmp_path):
    tiny.peft_adapter(tmp_path, model())
    learner = learner_for(tiny.ours(adapter=tmp_path, dtype="fp16"), scale=2.0**40)
    before = [param.clone() for param in learner.params]
    examples = tiny.random_examples(random.Random(0), 2)
    record = step.train_step(learner, examples, 0.1, 1, Config())
    assert record["skipped"] is True and record["grad_norm"] is None and record["loss"] > 0
    assert all(map(torch.equal, before, learner.params)) and not learner.optimizer.state
    assert learner.scaler.get_scale() == 2.0**39
    learner.scaler.update(256.0)
    assert "skipped" not in step.train_step(learner, examples, 0.1, 2, Config())
    moments = [t for state in learner.optimizer.state.values() for t in state.values()]
    assert {tensor.dtype for tensor in moments} == {torch.float32}


def test_a_step_that_runs_out_of_memory_is_redone_in_smaller_pieces(model, tmp_path, monkeypatch):
    tiny.peft_adapter(tmp_path, model())
    examples, real = tiny.random_examples(random.Random(0), 6), step.token_losses
    roomy, tight = (learner_for(tiny.ours(adapter=tmp_path), 200) for _ in range(2))
    expected = step.train_step(roomy, examples, 0.01, 1, Config())
    calls = []

    def limited(model, batch):
        calls.append(batch)  # the first pass fits, so there are gradients to throw away
        if len(calls) > 1 and (len(batch.counts) > 1 or not model.checkpointing):
            torch.empty(2**60, dtype=torch.uint8)
        return real(model, batch)

    monkeypatch.setattr(step, "token_losses", limited)
    found = step.train_step(tight, examples, 0.01, 1, Config())
    assert found | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-5)
    assert tight.model.checkpointing and tight.micro_tokens < 200
    monkeypatch.setattr(step, "token_losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunFailed, match="Out of memory"):
        step.train_step(tight, examples, 0.01, 2, Config())


@pytest.mark.parametrize("variant", [*tiny.FAMILIES, "falcon-rw"])
@pytest.mark.parametrize("quant", ["none", "nf4", "int8"])
def test_a_pass_makes_no_tensor_on_the_cpu_and_never_waits_for_the_device(model, variant, quant):
    """Fake tensors refuse to mix devices, and have no values for the host to read."""
    ours = tiny.ours(model(variant), quant=quant, dtype="fp16")
    add_lora(ours, dropout=0.1)
    train_rows(ours, [3, 4] * (quant == "none"), torch.float32)
    ours.to("meta").checkpointing = quant == "nf4"
    examples = tiny.random_examples(random.Random(0), 3)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = step.token_losses(ours.train(), make_batch(examples, "meta")).sum()
        found = torch.autograd.grad(loss, list(trainable(ours).values()))
    assert {(grad.device.type, grad.dtype) for grad in found} == {("meta", torch.float32)}
