"""Products that read quantised codes directly, against the product with the rebuilt weight."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from fast.forms import PLAIN

import minilora
from examples.dora import DoRALinear
from minilora.core import kernels, quant
from minilora.core.device import activation_bits
from minilora.core.quant import FourBitLinear, quantize, round_rows, times_hadamard
from minilora.fast import decode, four_bit, integers, layers
from minilora.fast.decode import generating


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


CPU = torch.device("cpu")


def use_bits(monkeypatch, bits):
    """Without VNNI, torch's slow loop stands in for 8 bits, so every x86 tests every way."""
    if bits == 7 and not activation_bits(CPU):
        pytest.skip("7-bit products need AVX2")
    if bits == 8 and activation_bits(CPU) < 8:  # oneDNN may have been forbidden to use VNNI.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    for module in (quant, integers, decode):
        monkeypatch.setattr(module, "activation_bits", lambda _: bits)
    monkeypatch.setattr(integers, "multiplies_int8", lambda _: True)


@pytest.fixture(params=[8, 7, 0], ids="{} bits".format)
def products(request, monkeypatch, either_form):
    use_bits(monkeypatch, request.param)
    return request.param


@pytest.mark.parametrize("bits", [8, 7])
@pytest.mark.parametrize("rows", [1, 2, 17, 130])
@pytest.mark.parametrize(("width", "columns"), [(13, 1), (1, 5), (2, 5), (72, 40)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_integer_product_is_the_plain_one(monkeypatch, bits, rows, width, columns, transposed):
    use_bits(monkeypatch, bits)
    codes = torch.randint(-127, 128, (width, columns), dtype=torch.int8)
    if transposed:
        codes = codes.view(columns, width).T
    for x in (torch.randn(width, rows).T, torch.ones(()).expand(rows, width)):
        x_codes, _ = round_rows(x, bits)
        found = kernels.integer_product(x_codes, codes)
        assert found.is_contiguous()
        assert torch.equal(found.float(), PLAIN[kernels, "integer_product"](x_codes, codes))


@pytest.mark.parametrize("activation", [-64, 64])
@pytest.mark.parametrize("weight", [-127, 127])
def test_the_largest_7_bit_codes_never_saturate(monkeypatch, activation, weight):
    use_bits(monkeypatch, 7)
    a = torch.full((40, 512), activation, dtype=torch.int8)
    b = torch.full((512, 512), weight, dtype=torch.int8)
    for layout in (b, b.T):
        assert integers.int_mm(a, layout).unique().tolist() == [512 * activation * weight]


@pytest.mark.parametrize(
    ("capability", "vnni", "limit", "bits"),
    [
        ("AVX2", False, "", 7),
        ("AVX512", False, "", 7),
        ("AVX512", True, "", 8),
        ("AVX512", True, "AVX2", 7),
        ("DEFAULT", False, "", 0),
        ("SVE256", False, "", 0),
    ],
)
def test_the_bits_follow_what_onednn_may_use(monkeypatch, capability, vnni, limit, bits):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert activation_bits.__wrapped__(CPU) == bits
    assert activation_bits.__wrapped__(torch.device("mps")) == 0


def test_an_int8_kernel_is_used_only_if_it_gives_the_right_sums(monkeypatch):
    def refuse(a, b):
        raise RuntimeError("not supported")

    assert not activation_bits(CPU) or integers.multiplies_int8(CPU)
    monkeypatch.setattr(integers, "activation_bits", lambda _: 8)
    kernels_and_verdicts = [
        (lambda a, b: a.int() @ b.int(), True),
        (lambda a, b: a.int() @ b.flatten().sort().values.view(b.shape).int(), False),
        (refuse, False),
    ]
    for kernel, verdict in kernels_and_verdicts:
        monkeypatch.setattr(torch, "_int_mm", kernel)
        assert integers.multiplies_int8.__wrapped__(CPU) == verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [True, False])
def test_4_bit_weights_are_rebuilt_in_one_place_to_bitsandbytes_own_bits(dtype, kind, nested):
    from bitsandbytes import functional as bnb

    places = set()
    for shape in [(300, 128), (7, 64), (40, 192)]:
        weight = torch.randn(shape) * torch.rand(shape[0], 1)
        packed, state = bnb.quantize_4bit(weight, None, None, 64, nested, kind)
        layer = FourBitLinear(packed, state.as_dict(packed=True))
        found = four_bit.rebuilt(layer, dtype)
        assert found.dtype == dtype and torch.equal(found, layer.dense(dtype))
        assert error(found, bnb.dequantize_4bit(packed, state)) < torch.finfo(dtype).eps * 4
        places.add(found.data_ptr())
    assert len(places) == 1, "if bitsandbytes has changed its C functions, follow it in in_scratch"


def test_without_bitsandbytes_c_function_the_weights_are_still_right(monkeypatch):
    layer = quantize(torch.randn(5, 64), "nf4")
    monkeypatch.setitem(four_bit.DTYPE_NAMES, torch.float32, "renamed")
    monkeypatch.setattr(four_bit, "writes_in_place", four_bit.writes_in_place.__wrapped__)
    assert torch.equal(four_bit.rebuilt(layer, torch.float32), layer.dense())


def test_the_c_function_never_gets_too_few_scales():
    layer = quantize(torch.randn(5, 64), "nf4")
    layer.store("absmax", layer.stored("absmax")[:-1])
    with pytest.raises(RuntimeError):
        four_bit.rebuilt(layer, torch.float32)


@pytest.mark.parametrize("width", [1, 13, 24, 96, 192, 2048, 2304, 2051])
def test_the_rotation_is_orthogonal_and_its_own_inverse(width):
    matrix = times_hadamard(torch.eye(width))
    torch.testing.assert_close(matrix, matrix.T)
    torch.testing.assert_close(matrix @ matrix, torch.eye(width))


@pytest.mark.parametrize(("width", "spread"), [(1536, 64), (4096, 2048), (11008, 256), (4544, 64)])
def test_a_wide_layer_spreads_an_outlier_further(width, spread):
    x = torch.zeros(2, 3, width)
    x[1, 2, 77] = 1
    shares = times_hadamard(x).abs()
    assert shares.count_nonzero() == shares[1, 2].count_nonzero() == spread
    assert shares.max().item() == pytest.approx(spread**-0.5)


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (1, 5)])
def test_w8a8_takes_a_single_row_or_column(products, shape):
    layer = quantize(torch.rand(shape) + 1, "w8a8")
    x = (torch.rand(3, shape[1]) + 1).requires_grad_()
    y = layer(x)
    y.sum().backward()  # This gradient has strides of 0.
    assert error(y, x @ layer.dense().T) < 0.01
    assert error(x.grad, layer.dense().sum(dim=0).expand(x.shape)) < 0.01


@pytest.mark.parametrize("bits", [8, 7])
def test_rounding_in_bf16_never_wraps_round(bits):
    x = torch.arange(1, 2**15 - 128, dtype=torch.int16).view(torch.bfloat16)[:, None]
    codes, _ = round_rows(torch.cat([x, -x], dim=1), bits)
    assert codes.max() <= (127 if bits == 8 else 64)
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
    coarser = 2 if products == 7 else 1
    assert error(y - layer.bias, expected) < 0.03 * coarser
    assert error(x.grad, upstream.double() @ weight.double()) < 0.02 * coarser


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
    use_bits(monkeypatch, 0)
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
