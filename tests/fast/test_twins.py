"""Each fast form against its plain twin, and each plain form against an equation under autograd."""

import random

import pytest
import tiny
import torch
import torch.nn.functional as F
from fast.forms import PLAIN, use_plain_forms

import minilora
from minilora.core import kernels
from minilora.core.adapt import trainable
from minilora.core.attention import AttentionPattern, Rows
from minilora.core.batch import share_prefixes
from minilora.fast import layers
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
@pytest.mark.parametrize("all_heads", tiny.first_quick([(6, 2), (3, 3), (5, 1)]))
@pytest.mark.parametrize(
    ("shared", "lengths"),
    [(0, [1]), (0, [17, 9, 17]), (0, [128]), (5, [300, 290]), (270, [9] * 20)],
)
def test_tiled_attention(how, all_heads, shared, lengths):
    heads, kv_heads = all_heads
    ids, paths = share_prefixes([[0] * shared + [row + 1] * n for row, n in enumerate(lengths)])
    pattern = AttentionPattern(8, kernel="math")
    rows = Rows(paths, "cpu")

    def plain(q, k, v):
        return rows.attend(pattern, 0, q, k, v).double()

    def fast(q, k, v):
        return TiledAttention.apply(q, k, v, plan_calls(rows, pattern, True, 0, q.dtype)).flatten(1)

    assert_twins(fast, plain, *((len(ids), n, 8) for n in (heads, kv_heads, kv_heads)), **how)


@pytest.mark.parametrize("how", TYPES)
def test_rms_norm_and_swiglu(either_form, how):
    def torchs_norm(x, weight):
        return F.rms_norm(x, [24], weight, eps=0.1)

    assert_twins(lambda x, w: kernels.rms_norm(x, w, 0.1), torchs_norm, (9, 24), (24,), **how)
    assert_twins(kernels.swiglu, lambda g, u: g * g.sigmoid() * u, (9, 24), (9, 24), **how)


@pytest.mark.parametrize("how", TYPES)
@pytest.mark.parametrize("tokens", [(9,), (2, 9)])
def test_add_product(either_form, how, tokens):
    def found(y, x, weight):
        return kernels.add_product(y.clone(), x, weight)

    def equation(y, x, weight):
        return y + torch.einsum("...i,oi->...o", x, weight)

    assert_twins(found, equation, (*tokens, 7), (*tokens, 3), (7, 3), **how)


@pytest.mark.parametrize("onednn", [False, True][: 1 + torch.backends.mkldnn.is_available()])
@pytest.mark.parametrize("rows", [1, 40, 70])
def test_frozen_matmul(either_form, monkeypatch, onednn, rows):
    monkeypatch.setattr(layers, "prefers_onednn", lambda: onednn)
    weight = torch.randn(7, 24)
    fast = kernels.FrozenMatmul.apply
    assert_twins(
        lambda x: fast(x.T, weight.to), lambda x: F.linear(x.T, weight.double()), (24, rows)
    )


@pytest.mark.parametrize("rows", [257, 272, 511])
def test_a_padded_product_is_the_same_and_can_be_added_to_in_place(monkeypatch, rows):
    monkeypatch.setattr(layers, "WORTH_PADDING", 0)
    weight = torch.randn(7, 24).bfloat16()

    def fast(x, more):
        return kernels.FrozenMatmul.apply(x, weight.to).add_(more)

    def plain(x, more):
        return F.linear(x, weight.double()) + more

    assert_twins(fast, plain, (rows, 24), (rows, 7), **TYPES[1])


def test_every_form_that_is_swapped_in_has_its_test():
    tested = {"matmul", "frozen_product", "integer_product", "rms_norm", "swiglu"}
    tested |= {"dequantize_4bit", "chunked_losses", "Rows", "add_product"}
    assert {name for _, name in PLAIN} == tested


@pytest.mark.parametrize(
    ("variant", "quant"),
    tiny.diagonal_quick(["llama", "opt", "mistral", "falcon"], ["none", "nf4", "int8", "w8a8"]),
)
def test_without_the_swap_a_model_has_the_same_losses_gradients_and_answers(
    model, tmp_path, monkeypatch, variant, quant
):
    """The rows share so much that the fast forms take tiles, and the cache stores a prefix."""
    tiny.peft_adapter(tmp_path, model(variant))
    examples = []
    for ids, trained in tiny.random_examples(random.Random(0), 2):
        examples.append(minilora.Example([9] * 140 + ids, [False] * 140 + trained))
    prompts = ["a" * 70 + end for end in ("b", "cde", "cf")]

    def results(attention, batch_size):
        options = {"dtype": "fp32", "device": "cpu", "quant": quant, "attention": attention}
        loaded = minilora.load(adapter=tmp_path, **options)
        losses = minilora.token_losses(loaded.model, minilora.make_batch(examples))
        gradients = torch.autograd.grad(losses.mean(), list(trainable(loaded.model).values()))
        answers = []
        for start in range(0, len(prompts), batch_size):  # A prompt alone shares no prefix.
            answers += loaded.generate(prompts[start:][:batch_size], max_new_tokens=4)
        return losses, torch.cat([gradient.flatten() for gradient in gradients]), answers

    *found, answers = results("auto", 3)
    use_plain_forms(monkeypatch)
    *expected, plain_answers = results("math", 1)
    # Where w8a8 rounds its activations, a last bit can move one of them to the next code.
    tolerance = 0.02 if quant == "w8a8" else 1e-4
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < tolerance * b.norm()
    assert answers == plain_answers or quant == "w8a8"
