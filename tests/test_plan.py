import json
import re
import subprocess
import sys

import pytest
import tiny
from test_recipes import LLAMA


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
    assert {p["steps"] for p in found} == {1}


@pytest.mark.parametrize(
    ("device", "cure"), [("v100-16gb", "--dtype fp16"), ("gtx1080", "--quant nf4")]
)
def test_what_does_not_fit_is_refused_with_settings_that_do(plan, device, cure):
    result = plan(device=device, dtype="fp32", status=2)
    words = re.search(r"With (.*) it needs", result.err)[1]
    assert cure in words and not result.json[0]["fits"]
    flags = dict(re.findall(r"--(\S+) (\S+)", words.replace("max-length", "max_length")))
    assert plan(device=device, **flags).json[0]["fits"]


def test_a_real_run_is_refused_before_it_looks_for_weights(plan):
    assert "No setting makes it fit" in plan(dry_run=None, max_memory=1, status=2).err


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("flags", ["--dtype fp32", "--quant nf4", "--dtype fp32 --max-memory 1.7"])
def test_the_plan_is_within_a_fifth_of_the_measured_peak(smollm2, tmp_path, flags):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(1500))))
    command = f"-m minilora train --model {smollm2} --data text.txt --device cpu --steps 3 {flags}"
    command += " --max-length 512 --batch-size 2"
    options = {"env": tiny.environment(), "stderr": subprocess.STDOUT, "text": True}
    text = subprocess.check_output([sys.executable, *command.split()], **options)
    peak, planned = map(
        float, re.search(r"peak memory +(\S+) GiB \(planned (\S+)\)", text).groups()
    )
    assert planned == pytest.approx(peak, rel=0.2)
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
