from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from minilora.core import loss
from minilora.fast import head as frozen_head
from minilora.models.layers import Linear
from minilora.models.tokens import TrainedTokens


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


class OnlyAHead:
    """A model whose layers give `hidden`."""

    def __init__(self, head, hidden):
        self.lm_head = head
        self.hidden = hidden
        self.vocab = getattr(head, "base", head).out_features

    def __call__(self, ids, rows):
        return self.hidden


class Capped(Linear):
    def forward(self, x):
        return 3 * torch.tanh(super().forward(x) / 3)


def batch_of(targets):
    slots = torch.arange(len(targets))
    return SimpleNamespace(ids=slots, rows=None, slots=slots, targets=targets)


@pytest.mark.parametrize("kind", [Linear, nn.Linear, Capped])
@pytest.mark.parametrize("trained", [[], ["bias"], ["weight", "bias"]], ids=str)
def test_chunks_equal_the_plain_loss_and_full_logits_never_exist(
    either_form, monkeypatch, kind, trained
):
    monkeypatch.setitem(loss.LOGITS_IN_A_CHUNK, "cpu", 1)
    monkeypatch.setitem(frozen_head.BLOCKS, "cpu", (200, 128))
    torch.manual_seed(0)
    head = kind(9, 500, bias=True)
    for name, param in head.named_parameters():
        nn.init.normal_(param).requires_grad_(name in trained)
    hidden = torch.randn(333, 9, requires_grad=True)
    batch = batch_of(torch.randint(500, (333,)))
    upstream = torch.randn(333)
    leaves = [hidden, *map(head.get_parameter, trained)]
    with Largest() as seen:
        chunked = loss.token_losses(OnlyAHead(head, hidden), batch)
        gradients = torch.autograd.grad(chunked @ upstream, leaves)

    logits = hidden @ head.weight.T + head.bias
    if kind is Capped:
        logits = 3 * torch.tanh(logits / 3)
    expected = logits.logsumexp(1) - logits[batch.slots, batch.targets]
    close = {"atol": 2e-5, "rtol": 1e-5}
    torch.testing.assert_close(loss.token_logits(OnlyAHead(head, hidden), batch), logits, **close)
    torch.testing.assert_close(chunked, expected, **close)
    torch.testing.assert_close(gradients, torch.autograd.grad(expected @ upstream, leaves), **close)
    assert seen.elements <= 333 * 500 / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("words", [1, 3, 7])
def test_a_nearly_certain_token_keeps_its_small_loss_and_gradient(monkeypatch, dtype, words):
    """With 1 or 3 words to a block, some blocks hold nothing but the target."""
    monkeypatch.setitem(frozen_head.BLOCKS, "cpu", (4, words))
    head = Linear(7, 7).to(dtype)
    head.weight.copy_(torch.eye(7) * 4 + torch.eye(7).roll(1, 0))
    hidden = (3 * torch.eye(7) + 1).to(dtype).requires_grad_()
    targets = torch.tensor([0, 1, 2, 3, 4, 0, 6])
    found = loss.token_losses(OnlyAHead(head, hidden), batch_of(targets))
    (1000 * found.sum()).backward()
    exact = hidden.detach().double().requires_grad_()
    expected = F.cross_entropy(exact @ head.weight.double().T, targets, reduction="none")
    (1000 * expected.sum()).backward()
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=0)
    errors = (hidden.grad - exact.grad).norm(dim=1) / exact.grad.norm(dim=1)
    assert expected[0] < 2e-4 and errors.max() < 0.01


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("ids", [[3, 128, 129, 299], range(256, 300), range(10, 290)], ids=len)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
def test_trained_rows_stand_in_for_their_frozen_ones(
    either_form, monkeypatch, bias, ids, dtype, tolerance
):
    """In the second case they fill a whole block, and in the third they are too many to keep."""
    monkeypatch.setitem(frozen_head.BLOCKS, "cpu", (70, 128))
    torch.manual_seed(0)
    ids = list(ids)
    base = Linear(9, 300, bias).to(dtype)
    for param in base.parameters():
        param.normal_()
    head = TrainedTokens(base, ids, nn.Parameter(2 * torch.randn(len(ids), 9)))
    hidden = torch.randn(200, 9).to(dtype).requires_grad_()
    batch = batch_of(torch.cat([torch.randint(300, (196,)), torch.tensor(ids[:4])]))
    upstream = torch.randn(200)
    found = loss.token_losses(OnlyAHead(head, hidden), batch)

    weight = base.weight.double().index_copy(0, torch.tensor(ids), head.rows.double())
    logits = hidden.double() @ weight.T + (base.bias if bias else 0)
    expected = F.cross_entropy(logits, batch.targets, reduction="none").float()
    results = [
        [losses, *torch.autograd.grad(losses @ upstream, [hidden, head.rows])]
        for losses in (found, expected)
    ]
    for a, b in zip(*results, strict=True):
        assert (a - b).norm() < tolerance * b.norm()


def test_map_logits_lines_up_the_chunks_of_several_models(monkeypatch):
    monkeypatch.setitem(loss.LOGITS_IN_A_CHUNK, "cpu", 1)
    torch.manual_seed(0)
    models = [OnlyAHead(nn.Linear(width, 50), torch.randn(150, width)) for width in (4, 9)]
    batch = batch_of(torch.randint(50, (150,)))
    found = loss.map_logits(lambda a, b, targets: a - b + targets[:, None], models, batch)
    first, second = (model.lm_head(model.hidden) for model in models)
    torch.testing.assert_close(found, first - second + batch.targets[:, None])


def test_in_fp16_the_loss_is_fp32_and_a_scale_beyond_fp16_is_harmless():
    torch.manual_seed(0)
    head = Linear(8, 50).half()
    head.weight.normal_(std=0.01)
    hidden = torch.randn(4, 8).half().requires_grad_()
    losses = loss.token_losses(OnlyAHead(head, hidden), batch_of(torch.arange(4)))
    (losses.sum() * 2**18).backward()
    exact = hidden.detach().float().requires_grad_()
    F.cross_entropy(exact @ head.weight.float().T, torch.arange(4), reduction="sum").backward()
    assert losses.dtype == torch.float32
    torch.testing.assert_close(hidden.grad.float() / 2**18, exact.grad, atol=1e-4, rtol=0)
