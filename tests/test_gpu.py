"""`python -m pytest -m gpu` on a machine with a CUDA card. Most are the device check's checks."""

import os

import pytest
import tiny
import torch

from minilora.core.device import card
from minilora.run.processes import choose_device
from scripts.checks.common import Bench, Skipped
from scripts.checks.listing import all_checks

pytestmark = pytest.mark.gpu
DEVICE = choose_device("cuda") if torch.cuda.is_available() else card((9, 0))
# Speed belongs in the benchmark.
CHECKS = [check for check in all_checks(DEVICE) if not check.name.startswith("speed")]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(DEVICE, tmp_path_factory.mktemp("bench"))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_the_device_check(bench, check):
    try:
        assert check.run(bench)
    except Skipped as reason:
        pytest.skip(str(reason))


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_match_the_cpu(model, variant):
    on_gpu = tiny.ours(model(variant), device="cuda")
    tiny.assert_same_logits(on_gpu, tiny.ours(model(variant)), length=600, tolerance=1e-3)


@pytest.mark.parametrize("variant", [*tiny.FAMILIES, "falcon-rw"])
@pytest.mark.parametrize("quant", ["nf4", "w8a8"])
def test_widths_that_suit_no_fast_kernel_train_as_on_the_cpu(model, train, cli, variant, quant):
    flags = {"model": model(variant), "quant": quant, "steps": 12, "checkpointing": "on"}
    found = tiny.losses(run := train(device="cuda", dtype="auto", **flags))
    assert found[0] == pytest.approx(tiny.losses(train(**flags))[0], rel=0.02)
    assert found[-1] < found[0]
    assert cli("generate", adapter=run, prompt="Item:", max_new_tokens=4, device="cuda").out


def test_a_quantised_model_moves_between_devices(model):
    loaded = tiny.ours(model(), quant="nf4", device="cuda")
    before = tiny.logits(loaded, ids := tiny.random_ids(20))
    torch.testing.assert_close(tiny.logits(loaded.cpu(), ids), before, atol=1e-3, rtol=0)
    assert torch.equal(tiny.logits(loaded.cuda(), ids), before)


def test_a_paged_run_resumes_on_a_cpu(train, at_step, tmp_path):
    base = tiny.write_model(tmp_path / "wide", intermediate_size=1600)
    flags = {"model": base, "optimizer": "paged-adamw8bit", "rank": 64, "lr": 1e-3}
    whole = train(device="cuda", **flags)
    at_step(2, tiny.stop)
    run = train(device="cuda", status=1, **flags)
    train(output=run, resume=True, **flags)
    assert tiny.losses(run) == pytest.approx(tiny.losses(whole), rel=0.01)


def test_a_run_expands_its_segments_and_lifts_its_cap_and_tf32_afterwards(train):
    train(device="cuda", max_memory=2, tf32=True)
    held = torch.empty(3 * 2**30, dtype=torch.uint8, device="cuda")
    assert held.is_cuda and not torch.backends.cuda.matmul.allow_tf32
    expandable = any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    users_own = os.getenv("PYTORCH_ALLOC_CONF") or os.getenv("PYTORCH_CUDA_ALLOC_CONF")
    assert expandable or users_own or DEVICE.system != "linux"


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_dpo_and_new_tokens_train_as_on_the_cpu(train, tmp_path, dtype):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.some_pairs(24))
    for flags in ({"objective": "dpo", "data": pairs}, {"add_tokens": "Item", "unfreeze": "mlp"}):
        flags |= {"steps": 10, "lr": 1e-3, "targets": "q_proj"}
        found = tiny.losses(train(device="cuda", dtype=dtype, **flags))
        assert found[0] == pytest.approx(tiny.losses(train(**flags))[0], rel=0.02)
        assert sum(found[-3:]) < sum(found[:3])


@pytest.mark.parametrize("flags", [{"dtype": "bf16", "quant": "nf4"}, {"dtype": "fp16"}])
def test_grpo_raises_its_reward(model, train, flags):
    """A card draws other samples than a CPU, so the two cannot be compared."""
    plugins = {"reward": lambda response, *_: sum("a" <= letter <= "m" for letter in response)}
    flags |= {"objective": "grpo", "steps": 20, "max_new_tokens": 5, "lr": 0.02}
    run = train(model=model("llama", "bytes"), device="cuda", plugins=plugins, **flags)
    first, *_, last = tiny.losses(run, "reward")
    assert last > first + 1.5
