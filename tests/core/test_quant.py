import itertools
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from bitsandbytes import functional as bnb
from safetensors.torch import load_file

from minilora.core.adapt import linear_paths, trainable
from minilora.core.batch import Example, make_batch
from minilora.core.loss import token_losses
from minilora.core.quant import QuantLinear, quantize

KINDS = ["nf4", "fp4", "int8", "w8a8"]


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def stored_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@pytest.mark.parametrize(
    ("kind", "error", "bits"),
    [("nf4", 0.092, 4.127), ("fp4", 0.122, 4.127), ("int8", 0.008, 8.03), ("w8a8", 0.008, 8.03)],
)
def test_error_and_size(kind, error, bits):
    layer = quantize(weight := gaussian(1024, 1024), kind)
    assert (layer.dense() - weight).norm() / weight.norm() == pytest.approx(error, abs=0.002)
    assert 8 * stored_bytes(layer) / weight.numel() == pytest.approx(bits, abs=0.02)
    assert not hasattr(layer, "weight")


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(7, 13), (5, 80), (4, 96), (3, 2), (300, 128)])
def test_four_bits_decode_as_a_plain_table_lookup(either_form, kind, shape):
    packed, state = bnb.quantize_4bit(gaussian(*shape), quant_type=kind, compress_statistics=True)
    scales = state.state2.code[state.absmax.long()]
    scales = scales * state.state2.absmax.repeat_interleave(256)[: len(scales)] + state.offset
    nibbles = torch.cat([packed >> 4, packed & 15], 1).flatten()[: shape[0] * shape[1]]
    expected = state.code[nibbles.long()] * scales.repeat_interleave(64)[: len(nibbles)]
    layer = quantize(gaussian(*shape), kind)
    torch.testing.assert_close(layer.dense(), expected.view(shape), atol=2e-4, rtol=1e-4)


def test_int8_has_the_codes_of_bitsandbytes():
    codes, _, _ = bnb.int8_vectorwise_quant(weight := gaussian(64, 80))
    assert (quantize(weight, "int8").packed != codes).float().mean() < 1e-3  # ties aside


@pytest.mark.parametrize("kind", KINDS)
def test_views_zeros_and_casts(kind):
    view = gaussian(96, 40).T
    layer = quantize(view, kind)
    assert torch.equal(layer.packed, quantize(view.contiguous(), kind).packed)
    assert not quantize(torch.zeros(7, 13), kind).dense().any()
    before = layer.dense()
    assert torch.equal(layer.half().to("cpu").bfloat16().dense(), before)
    assert {tensor.device.type for tensor in layer.to("meta").state_dict().values()} == {"meta"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_backward_is_right_in_any_dtype_and_keeps_nothing(either_form, kind, dtype):
    layer, x, saved = quantize(gaussian(24, 80), kind), gaussian(5, 80).to(dtype), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer.eval()(x.requires_grad_())
    y.backward(upstream := gaussian(5, 24).to(dtype))
    assert sum(tensor.numel() for tensor in saved) <= 24  # at most a step for each row
    weight = layer.dense()
    tolerance = 0.015 if kind == "w8a8" else 4 * torch.finfo(dtype).eps
    for found, expected in ((y, x.float() @ weight.T), (x.grad, upstream.float() @ weight)):
        assert found.dtype == dtype and (found - expected).norm() < tolerance * expected.norm()


def test_every_linear_is_quantised_whatever_the_targets_and_nothing_is_upcast(model, train):
    run = train(quant="nf4", targets="q_proj")
    loaded = tiny.ours(adapter=run, dtype="bf16")
    assert (
        sum(isinstance(m, QuantLinear) for m in loaded.modules()) == len(linear_paths(loaded)) == 14
    )
    frozen = {param.dtype for param in loaded.parameters() if not param.requires_grad}
    assert frozen == {torch.bfloat16, torch.uint8}


def combinations():
    """The quick ones have each quantisation once, and each dtype."""
    axes = (tiny.FAMILIES, ["none", *KINDS], ["fp32", "bf16", "fp16"], ["on", "off"])
    for family, quant, dtype, mode in itertools.product(*(range(len(axis)) for axis in axes)):
        quick = quant > 0 and (family, dtype, mode) == (quant - 1, quant % 3, quant % 2)
        values = [axis[n] for axis, n in zip(axes, (family, quant, dtype, mode), strict=True)]
        yield pytest.param(*values, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("variant", "quant", "dtype", "checkpointing"), list(combinations()))
def test_every_combination_trains_reloads_and_generates(
    model, train, cli, data, variant, quant, dtype, checkpointing
):
    flags = {"quant": quant, "dtype": dtype, "checkpointing": checkpointing, "dropout": 0.05}
    run = train(model=model(variant), steps=8, batch_size=2, eval_fraction=0, **flags)
    assert all(t.isfinite().all() for t in load_file(run / "adapter_model.safetensors").values())
    (after,) = cli("evaluate", adapter=run, data=data, dtype=dtype, max_rows=4, json=True).json
    assert after["loss"] < 0.9 * tiny.losses(run)[0]
    assert cli("generate", adapter=run, dtype=dtype, prompt="Item:", max_new_tokens=3).out


def four_bit(kind="nf4", double=True, **more):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double, **more
    )


@pytest.mark.parametrize(
    "how",
    tiny.first_quick(
        [
            four_bit(),
            transformers.BitsAndBytesConfig(load_in_8bit=True),
            four_bit("fp4", double=False),
            four_bit(bnb_4bit_quant_storage="bfloat16"),
            four_bit(llm_int8_skip_modules=["lm_head", "down_proj"]),
        ],
        2,
    ),
)
def test_a_checkpoint_that_bitsandbytes_saved(train, cli, refused, tmp_path, how):
    dense = tiny.write_model(
        tmp_path / "dense", "llama-tied-bias", hidden_size=192, intermediate_size=64
    )
    reference = tiny.theirs(dense, quantization_config=how, device_map="cpu")
    reference.save_pretrained(folder := tmp_path / "packed")
    tiny.write_tokenizer(folder)
    plain = tiny.theirs(dense)
    for name, module in reference.named_modules():
        weight = getattr(module, "weight", None)
        if getattr(weight, "quant_state", None):
            value = bnb.dequantize_4bit(weight.data, weight.quant_state)
            plain.get_submodule(name).weight.data = value.float()
        elif getattr(weight, "SCB", None) is not None:
            plain.get_submodule(name).weight.data = weight.data * weight.SCB[:, None] / 127
    tiny.assert_same_logits(tiny.ours(folder), plain, tolerance=1e-3)
    cli("merge", adapter=(run := train(model=folder)), output="merged")
    tiny.assert_same_logits(tiny.ours(adapter=run), tiny.theirs("merged"))
    assert "is stored in" in refused("merge", adapter=run, output="other", quant="none")


@pytest.mark.hub
@pytest.mark.slow
def test_nf4_on_smollm2_agrees_with_transformers_and_bitsandbytes(smollm2, tmp_path):
    tiny.peft_adapter(tmp_path, smollm2, r=4, lora_alpha=1)
    text = "The ferry leaves at nine, so pack the lamp, the map and a warm coat tonight."
    ids = transformers.AutoTokenizer.from_pretrained(smollm2)(text).input_ids
    examples = [Example(ids, [False] + [True] * (len(ids) - 1))]
    reference = tiny.theirs(smollm2, tmp_path, quantization_config=four_bit(), device_map="cpu")
    (expected := tiny.their_loss(reference.train(), examples)).backward()
    ours = tiny.ours(adapter=tmp_path, quant="nf4")
    (found := token_losses(ours, make_batch(examples)).mean()).backward()
    a, b = (
        torch.cat([param.grad.flatten() for _, param in sorted(trainable(m).items())])
        for m in (ours, reference)
    )
    assert found.item() == pytest.approx(expected.item(), rel=0.01)
    assert (a - b).norm() < 0.01 * b.norm()


@pytest.mark.slow
def test_a_plain_run_imports_neither_bitsandbytes_nor_the_oracles(model, data):
    code = (
        "import sys; from minilora.cli import main\n"
        f"assert main(['train', '--model', {str(model())!r}, '--data', {str(data)!r}]) == 0\n"
        "big = {'bitsandbytes', 'transformers', 'peft', 'trl', 'accelerate', 'datasets'}\n"
        "assert not big & set(sys.modules), big & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], env=tiny.environment(), capture_output=True
    )
    assert result.returncode == 0, result.stderr
