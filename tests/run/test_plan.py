import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny
import torch
from tiny import LLAMA_7B as LLAMA

import minilora
from examples import dora, lora_plus
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.memory import Footprint
from minilora.training.distributed import World


@pytest.fixture
def plan(cli, tmp_path):
    """The dry run of a Llama-2-7B, of which only the config exists, on 2,048-token rows."""
    tiny.write_tokenizer(tmp_path / "7b")
    (tmp_path / "7b/config.json").write_text(json.dumps(LLAMA))
    tiny.write_rows(tmp_path / "long.jsonl", [{"text": f"{n} " + "x" * 2000} for n in range(16)])
    usual = {"model": "7b", "data": "long.jsonl", "max_length": 2048, "dry_run": True, "json": True}
    return lambda **flags: cli("train", **usual | {"dtype": "auto"} | flags)


def test_the_plan_counts_weights_and_state_and_writes_nothing(plan, tmp_path):
    (dense,), (packed,) = (plan(device="h100", quant=quant).json for quant in ("none", "nf4"))
    assert dense["weights_gib"] == pytest.approx(6_738_415_616 * 2 / 2**30, abs=0.01)
    assert dense["optimiser_gib"] == pytest.approx(39_976_960 * 8 / 2**30, abs=0.01)
    linear = 6_738_415_616 - (rest := 2 * 32000 * 4096 + 65 * 4096)
    assert packed["weights_gib"] == pytest.approx((linear * 4.127 / 8 + rest * 2) / 2**30, abs=0.01)
    assert not (tmp_path / "runs").exists()


def test_a_cpu_takes_smaller_passes_in_fp32(plan):
    found = [plan(dtype=dtype, max_memory=200).json[0] for dtype in ("fp32", "bf16")]
    assert [p["micro_tokens"] for p in found] == [768, 1024]


def test_less_memory_means_smaller_passes_and_then_checkpointing(plan):
    found = [plan(device="h100", max_memory=gib).json[0] for gib in (200, 60, 30, 18)]
    assert [p["checkpointing"] for p in found] == [False, False, False, True]
    assert found[0]["micro_tokens"] > found[1]["micro_tokens"] > found[2]["micro_tokens"]
    assert all(p["peak_gib"] < gib for p, gib in zip(found, (200, 60, 30, 18), strict=True))
    assert {p["steps"] for p in found} == {3}


def test_only_as_many_layers_are_recomputed_as_memory_demands(plan):
    flags = {"device": "h100", "batch_size": 1}
    off, on = (plan(checkpointing=mode, **flags).json[0] for mode in ("off", "on"))
    halfway = 1.1 * (off["peak_gib"] + on["peak_gib"]) / 2
    result = plan(max_memory=halfway, **flags)
    assert [p["recomputed_layers"] for p in (off, result.json[0], on)] == [0, 16, 32]
    assert "checkpointing 16 of 32 layers" in result.err


@pytest.mark.parametrize(
    ("whole", "weights"),
    [
        (["lm_head", "model.layers.1.mlp"], 3 * 4096 * 11008),  # but not layers 10 to 19
        (["model.layers.2.self_attn.o_proj", "down_proj"], 4096 * 4096 + 32 * 4096 * 11008),
        (["mlp", "self_attn"], 32 * 4096 * (4 * 4096 + 3 * 11008)),
        (None, 0),
    ],
)
def test_the_plan_counts_what_a_quantised_checkpoint_leaves_whole(plan, tmp_path, whole, weights):
    all_packed = plan(device="h100", quant="nf4").json[0]["weights_gib"]
    stored = {"load_in_4bit": True, "llm_int8_skip_modules": whole}
    tiny.edit_json(tmp_path / "7b/config.json", quantization_config=stored)
    more = plan(device="h100").json[0]["weights_gib"] - all_packed
    assert more == pytest.approx(weights * (2 - 4.127 / 8) / 2**30, abs=0.002)


@pytest.mark.parametrize(
    ("flags", "keeps"),
    [
        ({"quant": "nf4"}, True),
        ({"checkpointing": "on"}, False),
        ({"attention": "math"}, False),
        ({"quant": "nf4", "plugins": {"layer": dora.DoRALinear}}, False),
    ],
)
def test_freed_memory_is_kept_unless_it_would_be_full_of_holes(train, monkeypatch, flags, keeps):
    asked = []
    monkeypatch.setattr("minilora.commands.train.tune_allocator", lambda **how: asked.append(how))
    train(steps=1, **flags)
    assert asked == [{"keep_freed": keeps}]


@pytest.mark.parametrize(("share", "again"), [(False, []), (0.5, [1, 0]), (True, [3, 2, 1, 0])])
def test_a_share_of_checkpointing_runs_only_the_first_layers_again(tmp_path, share, again):
    model = tiny.ours(tiny.write_model(tmp_path / "m", num_hidden_layers=4))
    minilora.add_lora(model)
    model.checkpointing = share
    ran = []
    for index, layer in enumerate(model.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, index=index: ran.append(index))
    batch = minilora.make_batch([minilora.Example([1, 2, 3], [False, True, True])])
    minilora.token_losses(model, batch).sum().backward()
    assert ran == [0, 1, 2, 3, *again]


def test_a_resumed_run_recomputes_the_layers_that_it_did(train, at_step, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("minilora.run.plan.Plan.fits", property(lambda plan: plan.recomputed))
        at_step(2, tiny.stop)
        run = train(status=1)
    train(output=run, resume=True)
    assert "checkpointing 1 of 2 layers (as before the resume)" in train.last.err


def test_a_step_that_just_fills_a_pass_counts_though_others_are_heavier(plan, tmp_path):
    def activations(lengths):
        rows = [
            {"prompt": "ab"[n], "completion": "y" * length} for length in lengths for n in range(2)
        ]
        tiny.write_rows(tmp_path / "long.jsonl", rows)
        flags = {"batch_size": 2, "no_shuffle": True, "eval_fraction": 0, "micro_tokens": 1024}
        return plan(device="h100", **flags).json[0]["activations_gib"]

    assert activations([600] * 10 + [450] * 10) == activations([450])


def test_a_long_system_prompt_gets_one_larger_pass(plan, tmp_path):
    rows = [{"prompt": "x" * 900 + str(n), "completion": "y" * 40} for n in range(16)]
    tiny.write_rows(tmp_path / "long.jsonl", rows)
    assert plan(dtype="bf16", max_memory=200).json[0]["micro_tokens"] == 2048


@pytest.mark.parametrize(
    ("bits", "said"), [(8, "int8, of 8-bit"), (7, "int8, of 7-bit"), (0, "dequantised")]
)
def test_w8a8_says_which_products_it_takes(plan, monkeypatch, bits, said):
    monkeypatch.setattr("minilora.run.describe.activation_bits", lambda device: bits)
    assert f"products      {said}" in plan(max_memory=200, quant="w8a8").err


@pytest.mark.parametrize(
    ("flags", "bits", "is_said"),
    [
        ({}, 7, True),
        ({"quant": "nf4"}, 8, True),
        ({}, 0, False),
        ({"quant": "w8a8"}, 7, False),
        ({"device": "h100"}, 7, False),
        ({"targets": "none", "unfreeze": "q_proj"}, 7, False),
    ],
)
def test_w8a8_is_suggested_only_where_it_is_faster(plan, train, monkeypatch, flags, bits, is_said):
    monkeypatch.setattr("minilora.run.prepare.activation_bits", lambda device: bits)
    result = plan(max_memory=200, **flags)
    assert ("--quant w8a8 would" in result.err) == is_said
    assert result.json[0]["quant"] == flags.get("quant", "none")
    train(dry_run=True)  # This model is narrow.
    assert "--quant w8a8" not in train.last.err


def suggested(result):
    words = re.search(r"In a new run, try (.*)a lower --max-length", result.err)[1]
    return {name.replace("-", "_"): value for name, value in re.findall(r"--(\S+) (\w+),", words)}


@pytest.mark.parametrize("device", tiny.first_quick(["v100-16gb", "gtx1080"]))
def test_what_does_not_fit_is_refused_with_settings_that_do(plan, device):
    result = plan(device=device, dtype="fp32", checkpointing="off", status=2)
    assert not result.json[0]["fits"]
    assert plan(device=device, **suggested(result)).json[0]["fits"]


HARD_CASES = [
    {"compile": True},
    {"unfreeze": "0.mlp", "targets": "q_proj"},
    {"master_dtype": "bf16"},
    {"attention": "efficient", "device": "a100", "max_memory": 12},
    {"plugins": {"optimizer": lora_plus.lora_plus}, "rank": 256},
]


@pytest.mark.parametrize("flags", tiny.first_quick(HARD_CASES, 2), ids=lambda flags: min(flags))
def test_a_remedy_never_suggests_what_would_be_refused(plan, flags):
    flags = {"device": "v100-16gb", "dtype": "fp32", "batch_size": 1, "steps": 1} | flags
    changes = suggested(plan(status=2, **flags))
    assert changes and plan(**flags | changes | {"max_memory": 200}).json[0]["fits"]


def test_a_remedy_keeps_to_the_stored_quantisation(plan, tmp_path):
    tiny.edit_json(tmp_path / "7b/config.json", quantization_config={"load_in_8bit": True})
    assert "quant" not in suggested(plan(device="a100", max_memory=5, status=2))


def saved_for_backward(model, examples):
    batch = minilora.make_batch(examples)
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        hidden = model.train()(batch.ids, batch.rows)
    assert hidden.requires_grad
    parameters = {param.untyped_storage().data_ptr() for param in model.parameters()}
    return sum(size for pointer, size in sizes.items() if pointer not in parameters)


@pytest.mark.parametrize(
    ("layer", "layers"),
    [
        (dora.DoRALinear, None),
        (None, [9, 10, 11]),
        pytest.param(None, None, marks=pytest.mark.slow),
        pytest.param(None, [0], marks=pytest.mark.slow),
    ],
)
def test_the_plan_follows_a_custom_layer_and_chosen_layers(cli, preview, tmp_path, layer, layers):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 12}
    base = tiny.write_model(tmp_path / "m", **sizes)
    examples = preview([{"prompt": "x" * 700, "completion": "y"}], model=base)
    flags = {"model": base, "data": "given.jsonl", "layers": layers, "dry_run": True, "json": True}
    (planned,) = cli("train", plugins={"layer": layer}, **flags).json
    adapted = tiny.ours(base)
    minilora.add_lora(adapted, layer=layer or minilora.LoRALinear, layers=layers)
    assert planned["trainable"] == sum(p.numel() for p in adapted.parameters() if p.requires_grad)
    kept = saved_for_backward(adapted, examples) / 2**30
    layers_kept = 12 - min(layers or [0])
    in_flight = 1 + 1 / layers_kept  # The plan counts one more layer, for the one at work.
    assert planned["activations_gib"] == pytest.approx(kept * in_flight, rel=0.12)


@pytest.mark.parametrize("dtype", tiny.first_quick(["fp32", "bf16"]))
@pytest.mark.parametrize(
    ("variant", "shared", "kernel"),
    [*((name, 0, "auto") for name in tiny.FAMILIES), ("llama", 150, "auto"), ("llama", 0, "math")],
)
def test_what_the_layers_keep_is_what_a_real_pass_keeps(model, variant, shared, kernel, dtype):
    adapted = tiny.ours(model(variant), dtype=dtype, attention=kernel)
    minilora.add_lora(adapted, dropout=0.1)
    rows = [[0] * shared + [row] * 10 * row for row in range(1, 7)]
    examples = [minilora.Example(ids, [False] + [True] * (len(ids) - 1)) for ids in rows]
    description = SimpleNamespace(config=Config(), architecture={}, plugins=Plugins())
    totals = Footprint(adapted, "cpu", description, World()).of_pass(examples)
    # Recomputing the first half of the layers saves what they keep, but for their inputs.
    half = len(adapted.layers) // 2
    layer_input = len(minilora.make_batch(examples).ids) * 48 * adapted.dtype.itemsize
    planned = 2 * (totals[0] - totals[half] + half * layer_input)
    assert planned == pytest.approx(saved_for_backward(adapted, examples), rel=0.12)


def test_a_layer_that_needs_real_values_is_guessed_at_and_that_is_said(train):
    class Peeking(minilora.LoRALinear):
        def forward(self, x):
            return super().forward(x) * min(1, 1 + x.abs().max().item())

    assert len(tiny.losses(train(steps=1, plugins={"layer": Peeking}))) == 1
    assert "its activations are only guessed" in train.last.err


def test_a_real_run_is_refused_before_it_looks_for_weights(plan):
    assert "This run needs about" in plan(dry_run=None, max_memory=1, status=2).err


def peak_and_plan(flags):
    command = [sys.executable, *f"-m minilora train --device cpu {flags}".split()]
    options = {"env": tiny.environment(), "stderr": subprocess.STDOUT, "text": True}
    text = subprocess.check_output(command, **options)
    return map(float, re.search(r"peak memory +(\S+) GiB \(planned (\S+)\)", text).groups())


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.mark.hub
@pytest.mark.slow
@on_linux
@pytest.mark.parametrize(
    "flags", ["--dtype fp32", "--quant nf4", "--checkpointing on", "--dtype fp32 --max-memory 1.7"]
)
def test_the_plan_is_near_the_measured_peak(smollm2, tmp_path, flags):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(1500))))
    usual = f"--model {smollm2} --data text.txt --steps 3 --max-length 512 --batch-size 2"
    peak, planned = peak_and_plan(f"{usual} {flags}")
    assert planned == pytest.approx(peak, rel=0.1)
    assert peak <= 1.7 or "max-memory" not in flags


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("quant", ["nf4", "int8", "w8a8"])
def test_rebuilt_weights_leave_no_holes(tmp_path, quant):
    """Each of these 12 layers would leave two holes of 16 MiB."""
    sizes = {"hidden_size": 384, "intermediate_size": 10880, "num_hidden_layers": 12}
    tiny.write_model(tmp_path / "m", **sizes)
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.some_rows(2))
    usual = "--model m --data rows.jsonl --steps 2 --batch-size 1 --rank 1 --dtype fp32"
    usual += " --eval-fraction 0"
    peak, planned = peak_and_plan(f"{usual} --quant {quant}")
    assert peak < planned + 0.19  # half of those holes


@on_linux
@pytest.mark.parametrize("flags", tiny.first_quick(["--add-tokens <new>", "--unfreeze lm_head"]))
def test_chunks_of_logits_leave_no_holes(tmp_path, flags):
    """This row has 40 chunks of 32 MiB."""
    tiny.write_model(tmp_path / "m", vocab_size=2**17, max_position_embeddings=4096)
    tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "<new>", "completion": "x" * 2560}])
    usual = "--model m --data rows.jsonl --steps 1 --dtype fp32 --eval-fraction 0"
    peak, planned = peak_and_plan(f"{usual} {flags}")
    assert peak < planned + 0.1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ever_new_batch_shapes_do_not_grow_the_process(tmp_path):
    folder = tiny.write_model(tmp_path / "m", hidden_size=384, intermediate_size=512)

    def peak(steps):
        command = f"-m minilora train --model {folder} --device cpu --batch-size 2 --steps {steps}"
        options = {"env": tiny.environment(), "stderr": subprocess.STDOUT, "text": True}
        text = subprocess.check_output([sys.executable, *command.split()], **options)
        return float(re.search(r"peak memory +(\S+)", text)[1])

    assert peak(120) < peak(15) + 0.1
