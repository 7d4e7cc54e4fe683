"""Each hand-written pass against its plain twin under autograd."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minilora.core import kernels
from minilora.core.attention import plain_attention


def assert_twins(fast, plain, *shapes, dtype=torch.float32, tolerance=2e-5):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    found, expected = fast(*inputs), plain(*exact)
    upstream = torch.randn_like(found)
    ours = [found, *torch.autograd.grad(found, inputs, upstream)]
    twins = [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    for a, b in zip(ours, twins, strict=True):
        assert a.dtype == dtype and (a - b).norm() <= tolerance * max(b.norm(), 1)


TYPES = [{}, {"dtype": torch.bfloat16, "tolerance": 0.015}]


@pytest.mark.parametrize("how", TYPES)
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 3), (5, 1)])
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (3, 17), (1, 128), (2, 300)])
def test_tiled_attention(how, heads, kv_heads, rows, length):
    def plain(*qkv):
        return plain_attention(*(x.transpose(1, 2) for x in qkv)).double()

    def fast(*qkv):
        return kernels.TiledAttention.apply(*(x.transpose(1, 2) for x in qkv))

    assert_twins(fast, plain, *((rows, length, n, 8) for n in (heads, kv_heads, kv_heads)), **how)


@pytest.mark.parametrize("how", TYPES)
def test_normalise_and_swiglu(how):
    def torchs_norm(x):
        return F.rms_norm(x, [24], eps=0.1)

    for ours in (kernels.plain_normalise, kernels.normalise):
        assert_twins(partial(ours, eps=0.1), torchs_norm, (9, 24), **how)
    for ours in (kernels.plain_swiglu, kernels.swiglu):
        assert_twins(ours, lambda g, u: g * g.sigmoid() * u, (9, 24), (9, 24), **how)


@pytest.mark.parametrize("onednn", [False, True][: 1 + torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("rows", [1, 40, 70])
def test_frozen_matmul(monkeypatch, onednn, rows):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: onednn)
    weight = torch.randn(7, 24)
    fast = kernels.FrozenMatmul.apply
    assert_twins(
        lambda x: fast(x.T, weight.to), lambda x: F.linear(x.T, weight.double()), (24, rows)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (5, 1031), (70, 49152)])
def test_log_softmax_in_place_gives_the_very_same_numbers(shape, dtype):
    torch.manual_seed(0)
    logits = (20 * torch.randn(shape)).to(dtype)
    expected = logits.log_softmax(-1, torch.float32)
    found = kernels.log_softmax_(logits)
    assert torch.equal(found, expected)
    assert (found.data_ptr() == logits.data_ptr()) == (dtype == torch.float32)
