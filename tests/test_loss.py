import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from minilora import loss
from minilora.models.layers import Linear


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if isinstance(result := func(*args, **kwargs or {}), torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("head_trains", [False, True])
def test_chunks_equal_the_plain_loss_and_full_logits_never_exist(monkeypatch, head_trains):
    monkeypatch.setitem(loss.LOGITS_IN_A_CHUNK, "cpu", 1)
    torch.manual_seed(0)
    head, targets, weights = Linear(9, 500), torch.randint(500, (333,)), torch.randn(333)
    head.weight.normal_().requires_grad_(head_trains)
    hidden = torch.randn(333, 9, requires_grad=True)
    leaves = [hidden, head.weight][: 1 + head_trains]
    with Largest() as seen:
        chunked = loss.cross_entropy(hidden, head, targets, 500)
        gradients = torch.autograd.grad(chunked @ weights, leaves)
    plain = F.cross_entropy(hidden @ head.weight.T, targets, reduction="none")
    torch.testing.assert_close(chunked, plain, atol=1e-5, rtol=1e-5)
    expected = torch.autograd.grad(plain @ weights, leaves)
    torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-5)
    assert seen.elements <= 333 * 500 / 2


def test_in_fp16_the_loss_is_fp32_and_a_scale_beyond_fp16_is_harmless():
    torch.manual_seed(0)
    head, hidden = Linear(8, 50).half(), torch.randn(4, 8).half().requires_grad_()
    head.weight.normal_(std=0.01)
    losses = loss.cross_entropy(hidden, head, torch.arange(4), 50)
    (losses.sum() * 2**18).backward()
    exact = hidden.detach().float().requires_grad_()
    F.cross_entropy(exact @ head.weight.float().T, torch.arange(4), reduction="sum").backward()
    assert losses.dtype == torch.float32
    torch.testing.assert_close(hidden.grad.float() / 2**18, exact.grad, atol=1e-4, rtol=0)
