"""Each hand-written pass against its plain twin under autograd."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from minilora.core import kernels
from minilora.core.attention import AttentionPattern, Rows
from minilora.core.batch import share_prefixes
from minilora.fast.attention import TiledAttention, plan_calls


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
@pytest.mark.parametrize(
    ("shared", "lengths"),
    [(0, [1]), (0, [17, 9, 17]), (0, [128]), (5, [300, 290]), (270, [9] * 20)],
)
def test_tiled_attention(how, heads, kv_heads, shared, lengths):
    ids, paths = share_prefixes([[0] * shared + [row + 1] * n for row, n in enumerate(lengths)])
    pattern = AttentionPattern(8, kernel="math")
    rows = Rows(paths, "cpu")

    def plain(q, k, v):
        return rows.attend(pattern, 0, q, k, v).double()

    def fast(q, k, v):
        return TiledAttention.apply(q, k, v, plan_calls(rows, pattern, True, 0, q.dtype)).flatten(1)

    assert_twins(fast, plain, *((len(ids), n, 8) for n in (heads, kv_heads, kv_heads)), **how)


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


@pytest.mark.parametrize("rows", [257, 272, 511])
def test_a_padded_product_is_the_same_and_can_be_added_to_in_place(monkeypatch, rows):
    monkeypatch.setattr(kernels, "WORTH_PADDING", 0)
    weight = torch.randn(7, 24).bfloat16()

    def fast(x, more):
        return kernels.FrozenMatmul.apply(x, weight.to).add_(more)

    def plain(x, more):
        return F.linear(x, weight.double()) + more

    assert_twins(fast, plain, (rows, 24), (rows, 7), **TYPES[1])
