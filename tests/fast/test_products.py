"""Products that read quantised codes directly, against the product with the rebuilt weight."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from fast.forms import PLAIN

import minilora
from examples.dora import DoRALinear
from minilora.core import kernels, quant
from minilora.core.quant import FourBitLinear, quantize, round_rows, times_hadamard
from minilora.fast import decode, layers
from minilora.fast.decode import generating


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["int8 products", "dequantised"])
def products(request, monkeypatch, either_form):
    """Without VNNI, torch's slow loop stands in, so that every machine tests both ways."""
    is_int8 = request.param == "int8 products"
    monkeypatch.setattr(quant, "has_int8", lambda _: is_int8)
    for module in (layers, decode):
        monkeypatch.setattr(module, "multiplies_int8", lambda _: is_int8)


@pytest.mark.parametrize("rows", [1, 2, 17, 130])
@pytest.mark.parametrize(("width", "columns"), [(13, 1), (2, 5), (72, 40)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_integer_product_is_the_plain_one(monkeypatch, rows, width, columns, transposed):
    monkeypatch.setattr(layers, "multiplies_int8", lambda _: True)
    codes = torch.randint(-127, 128, (width, columns), dtype=torch.int8)
    if transposed:
        codes = codes.view(columns, width).T
    for x in (torch.randn(width, rows).T, torch.ones(()).expand(rows, width)):
        x_codes, _ = round_rows(x)
        found = kernels.integer_product(x_codes, codes)
        assert found.dtype == torch.int32
        assert torch.equal(found.float(), PLAIN[kernels, "integer_product"](x_codes, codes))


def test_an_int8_kernel_is_used_only_if_it_gives_the_right_sums(monkeypatch):
    def refuse(a, b):
        raise RuntimeError("not supported")

    monkeypatch.setattr(layers, "has_int8", lambda _: True)
    kernels_and_verdicts = [
        (lambda a, b: a.int() @ b.int(), True),
        (lambda a, b: a.int() @ b.flatten().sort().values.view(b.shape).int(), False),
        (refuse, False),
    ]
    for kernel, verdict in kernels_and_verdicts:
        monkeypatch.setattr(torch, "_int_mm", kernel)
        assert layers.multiplies_int8.__wrapped__(torch.device("cpu")) == verdict


@pytest.mark.parametrize("width", [1, 13, 24, 96, 192])
def test_the_rotation_is_orthogonal_and_its_own_inverse(width):
    matrix = times_hadamard(torch.eye(width))
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(matrix @ matrix, torch.eye(width))


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (1, 5)])
def test_w8a8_takes_a_single_row_or_column(products, shape):
    layer = quantize(torch.rand(shape) + 1, "w8a8")
    x = (torch.rand(3, shape[1]) + 1).requires_grad_()
    y = layer(x)
    y.sum().backward()  # This gradient has strides of 0.
    assert error(y, x @ layer.dense().T) < 0.01
    assert error(x.grad, layer.dense().sum(dim=0).expand(x.shape)) < 0.01


def test_rounding_in_bf16_never_wraps_round():
    x = torch.arange(1, 2**15 - 128, dtype=torch.int16).view(torch.bfloat16)[:, None]
    codes, _ = round_rows(torch.cat([x, -x], dim=1))
    assert (codes[:, 0] >= 0).all() and torch.equal(codes[:, 0], -codes[:, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_w8a8_keeps_the_small_channels_beside_a_huge_one(products, dtype):
    weight = torch.randn(40, 128) * torch.logspace(-1, 0, 40)[:, None]
    weight[:, 5] *= 0.01
    layer = quantize(weight, "w8a8")
    layer.bias = torch.nn.Parameter(torch.randn(40), requires_grad=False)
    x = torch.randn(3, 7, 128)
    x[..., 5] = 60
    x = x.to(dtype).requires_grad_()
    upstream = (1e-3 * torch.randn(3, 7, 40)).to(dtype)
    y = layer(x)
    y.backward(upstream)
    expected = x.double() @ layer.dense().double().T
    unrotated = torch.mul(*round_rows(x.detach().float().flatten(0, 1)))
    assert error(unrotated.view(x.shape) @ layer.dense().T, expected) > 0.1
    assert error(y - layer.bias, expected) < 0.03
    assert error(x.grad, upstream.double() @ weight.double()) < 0.02


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_w8a8_does_not_hide_an_overflow_from_the_loop(products, bad):
    layer = quantize(torch.randn(8, 64), "w8a8")
    x = torch.zeros(2, 64, requires_grad=True)
    upstream = torch.zeros(2, 8)
    upstream[0, 3] = bad
    layer(x).backward(upstream)
    assert not x.grad[0].isfinite().any() and not x.grad[1].any()


@pytest.mark.parametrize("rows", [1, 6, 7, 64, 65])
@pytest.mark.parametrize("shape", [(37, 128), (40, 80)])
@torch.no_grad()
def test_int8_for_a_few_rows_is_as_exact_as_bf16(products, rows, shape):
    layer = quantize(torch.randn(shape), "int8")
    x = torch.randn(rows, shape[1] + 1).bfloat16()[:, 1:]  # neither contiguous nor aligned
    x[:, 5] *= 300
    assert error(layer(x), x.double() @ layer.dense().double().T) < 0.004


@pytest.mark.parametrize("kind", ["int8", "w8a8"])
@pytest.mark.parametrize("rows", [1, 3, 5, 65])
def test_blocks_of_codes_give_the_whole_product_in_fp32(monkeypatch, kind, rows):
    monkeypatch.setattr(quant, "has_int8", lambda _: False)
    monkeypatch.setattr(layers, "CACHED_WEIGHTS", 500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    layer = quantize(torch.randn(37, 80), kind)
    x = torch.randn(rows, 80, requires_grad=True)
    upstream = torch.randn(rows, 37)
    layer(x).backward(upstream)
    assert error(x.grad, upstream.double() @ layer.dense().double()) < 1e-5
    with torch.no_grad():
        assert error(layer(x), x.double() @ layer.dense().double().T) < 1e-5


def test_unweaving_undoes_weaving():
    packed = torch.randint(256, (64 * 96, 1), dtype=torch.uint8)
    assert torch.equal(decode.unweave(decode.weave(packed, 192), 192), packed)


@pytest.fixture
def woven_calls(monkeypatch):
    """The rows of each call to the 4-bit kernel. Where the CPU has none, a stand-in computes it."""

    def stand_in(x, woven, shape, absmax, levels, block):
        # A byte holds one column of two rows that lie 16 apart, the later row in its high half.
        pairs = woven.view(-1, shape[1] // 2, 16, 2).permute(0, 2, 1, 3).flatten(2)
        codes = torch.cat([pairs & 15, pairs >> 4], dim=1).view(shape)
        weight = levels[codes.long()] * absmax.T.repeat_interleave(block, dim=1)
        return (x.float() @ weight.T).to(x.dtype)

    from bitsandbytes import functional as bnb

    if not decode.has_woven_product():
        monkeypatch.setattr(torch.ops.bitsandbytes, "gemv_4bit", SimpleNamespace(default=stand_in))
        with monkeypatch.context() as patch:
            patch.setattr(bnb, "has_avx512bf16", lambda: True)
            assert decode.has_woven_product.__wrapped__()
        monkeypatch.setattr(decode, "has_woven_product", lambda: True)
    calls = []
    real = decode.woven_product
    monkeypatch.setattr(decode, "woven_product", lambda x, *a: calls.append(len(x)) or real(x, *a))
    return calls


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(32, 64), (96, 192), (40, 64), (32, 80)])
@torch.no_grad()
def test_woven_codes_give_the_same_weight_and_product_and_come_back(woven_calls, kind, shape):
    layer = quantize(torch.randn(shape), kind)
    layer.dtype = torch.bfloat16  # It stands for a whole model.
    packed, weight = layer.packed.clone(), layer.dense()
    suits = shape in ((32, 64), (96, 192))
    with generating(layer):
        with generating(layer):  # The inner block must neither weave again nor unweave.
            pass
        assert torch.equal(layer.packed, packed) != suits
        assert torch.equal(layer.dense(), weight)
        for rows in (1, 5, 70, 300):
            x = torch.randn(rows, shape[1]).bfloat16()
            assert error(layer(x), x.double() @ weight.double().T) < 0.006
    assert woven_calls == [1, 5, 70] * suits
    assert torch.equal(layer.packed, packed) and torch.equal(layer.dense(), weight)


@pytest.mark.parametrize("layer", [minilora.LoRALinear, DoRALinear])
def test_generating_leaves_the_codes_as_they_were_even_after_an_error(woven_calls, tmp_path, layer):
    folder = tiny.write_model(tmp_path / "m", hidden_size=192, intermediate_size=64)
    model = tiny.ours(folder, quant="nf4", dtype="bf16")
    minilora.add_lora(model, layer=layer)
    linears = [module for module in model.modules() if isinstance(module, FourBitLinear)]
    before = [linear.packed.clone() for linear in linears]
    expected = tiny.logits(model, ids := tiny.random_ids(5))
    with pytest.raises(KeyboardInterrupt), generating(model):
        assert error(tiny.logits(model, ids), expected) < 0.03
        raise KeyboardInterrupt
    assert len(woven_calls) == len(linears) * (layer is minilora.LoRALinear)
    assert all(torch.equal(a.packed, b) for a, b in zip(linears, before, strict=True))
    assert torch.equal(tiny.logits(model, ids), expected)
