import json
import re
import subprocess
import sys

import pytest
import tiny
import torch
from tiny import LLAMA_7B as LLAMA

import minilora
from examples import dora, lora_plus
from minilora.options.config import Config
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


def test_the_heap_is_planned_with_holes_for_rebuilt_weights(plan):
    dense, nf4 = (plan(quant=kind, max_memory=400).json[0] for kind in ("none", "nf4"))
    # Each of the 32 layers leaves about two 11008 x 4096 weights' worth.
    holes = 2 * 32 * 11008 * 4096 * {"fp32": 4, "bf16": 2}[nf4["dtype"]] / 2**30
    assert nf4["heap_gib"] - dense["heap_gib"] == pytest.approx(holes, rel=0.05)


def test_a_run_that_recomputes_hands_freed_memory_back(plan):
    off, on = (plan(checkpointing=mode, max_memory=400).json[0] for mode in ("off", "on"))
    assert off["heap_gib"] > 0 and "heap_gib" not in on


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


@pytest.mark.parametrize("vnni", [True, False])
def test_w8a8_says_which_products_it_takes(plan, monkeypatch, vnni):
    monkeypatch.setattr("minilora.run.describe.has_int8", lambda device: vnni)
    said = "products      int8" if vnni else "products      dequantised"
    assert said in plan(max_memory=200, quant="w8a8").err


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
    footprint = Footprint(adapted, "cpu", Config(), World())
    planned = sum(footprint.kept_in_a_pass(examples)[0])
    assert planned == pytest.approx(saved_for_backward(adapted, examples), rel=0.12)


def test_a_layer_that_needs_real_values_is_guessed_at_and_that_is_said(train):
    class Peeking(minilora.LoRALinear):
        def forward(self, x):
            return super().forward(x) * min(1, 1 + x.abs().max().item())

    assert len(tiny.losses(train(steps=1, plugins={"layer": Peeking}))) == 1
    assert "its activations are only guessed" in train.last.err


def test_a_real_run_is_refused_before_it_looks_for_weights(plan):
    assert "This run needs about" in plan(dry_run=None, max_memory=1, status=2).err


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "flags", ["--dtype fp32", "--quant nf4", "--checkpointing on", "--dtype fp32 --max-memory 1.7"]
)
def test_the_plan_is_near_the_measured_peak(smollm2, tmp_path, flags):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(1500))))
    command = f"-m minilora train --model {smollm2} --data text.txt --device cpu --steps 3 {flags}"
    command += " --max-length 512 --batch-size 2"
    options = {"env": tiny.environment(), "stderr": subprocess.STDOUT, "text": True}
    text = subprocess.check_output([sys.executable, *command.split()], **options)
    peak, planned = map(
        float, re.search(r"peak memory +(\S+) GiB \(planned (\S+)\)", text).groups()
    )
    assert 0.95 * peak <= planned <= 1.15 * peak  # Too high a plan is the safe side.
    assert peak <= 1.7 or "max-memory" not in flags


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
