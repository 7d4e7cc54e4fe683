"""Products that read quantised codes directly, against the product with the rebuilt weight."""

import pytest
import tiny
import torch

import minilora
from examples.dora import DoRALinear
from minilora.core import few_rows, int8
from minilora.core.quant import FourBitLinear, quantize
from minilora.fast.decode import generating


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["int8 products", "dequantised"])
def products(request, monkeypatch):
    """Without VNNI, torch's slow loop stands in, so that every machine tests both ways."""
    for module in (int8, few_rows):
        monkeypatch.setattr(module, "multiplies_int8", lambda _: request.param == "int8 products")


@pytest.mark.parametrize("width", [1, 13, 24, 96, 192])
def test_the_rotation_is_orthogonal_and_its_own_inverse(width):
    matrix = int8.rotate(torch.eye(width))
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(matrix @ matrix, torch.eye(width))


@pytest.mark.parametrize("rows", [1, 2, 17, 130])
@pytest.mark.parametrize(("width", "columns"), [(13, 1), (2, 5), (72, 40)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_integer_product_is_the_plain_one(rows, width, columns, transposed):
    codes = torch.randint(-127, 128, (width, columns), dtype=torch.int8)
    if transposed:
        codes = codes.view(columns, width).T
    for x in (
        torch.randn(rows, width),
        torch.randn(width, rows).T,
        torch.ones(()).expand(rows, width),
    ):
        torch.testing.assert_close(int8.int8_matmul(x, codes), int8.plain_int8_matmul(x, codes))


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
    codes, _ = int8.round_rows(torch.cat([x, -x], dim=1))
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
    unrotated = int8.int8_matmul(x.detach().float().flatten(0, 1), torch.eye(128).to(torch.int8))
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
    monkeypatch.setattr(int8, "multiplies_int8", lambda _: False)
    monkeypatch.setattr(few_rows, "CACHED_WEIGHTS", 500)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    layer = quantize(torch.randn(37, 80), kind)
    x = torch.randn(rows, 80, requires_grad=True)
    upstream = torch.randn(rows, 37)
    layer(x).backward(upstream)
    assert error(x.grad, upstream.double() @ layer.dense().double()) < 1e-5
    with torch.no_grad():
        assert error(layer(x), x.double() @ layer.dense().double().T) < 1e-5


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(32, 64), (96, 192), (40, 64), (32, 80)])
@torch.no_grad()
def test_woven_codes_give_the_same_weight_and_product_and_come_back(kind, shape):
    layer = quantize(torch.randn(shape), kind)
    packed, weight = layer.packed.clone(), layer.dense()
    layer.weave()
    suits = shape in ((32, 64), (96, 192)) and few_rows.has_four_bit_product()
    assert torch.equal(layer.packed, packed) != suits
    assert torch.equal(layer.dense(), weight)
    for rows in (1, 5, 70, 300):
        x = torch.randn(rows, shape[1]).bfloat16()
        assert error(layer(x), x.double() @ weight.double().T) < 0.006
    layer.unweave()
    assert torch.equal(layer.packed, packed)


def test_unweaving_undoes_weaving():
    packed = torch.randint(256, (64 * 96, 1), dtype=torch.uint8)
    assert torch.equal(few_rows.unweave(few_rows.weave(packed, 192), 192), packed)


@pytest.mark.parametrize("layer", [minilora.LoRALinear, DoRALinear])
def test_generating_leaves_the_codes_as_they_were_even_after_an_error(tmp_path, monkeypatch, layer):
    monkeypatch.setattr(few_rows, "has_four_bit_product", lambda: True)
    folder = tiny.write_model(tmp_path / "m", hidden_size=192, intermediate_size=64)
    model = tiny.ours(folder, quant="nf4", dtype="bf16")
    minilora.add_lora(model, layer=layer)
    linears = [module for module in model.modules() if isinstance(module, FourBitLinear)]
    before = [linear.packed.clone() for linear in linears]
    with pytest.raises(KeyboardInterrupt), generating(model):
        woven = any(linear.woven_absmax is not None for linear in linears)
        raise KeyboardInterrupt
    assert woven == (layer is minilora.LoRALinear)
    assert all(torch.equal(a.packed, b) for a, b in zip(linears, before, strict=True))
