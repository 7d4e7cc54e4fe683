"""`python scripts/run_tests.py -m gpu` on a machine with a CUDA card."""

import random

import pytest
import tiny
import torch
from torch.nn.attention import SDPBackend

from minilora.core import attention
from minilora.core.adapt import add_lora
from minilora.core.batch import make_batch
from minilora.core.loss import token_losses

pytestmark = pytest.mark.gpu
CUDA = {"device": "cuda", "dtype": "auto"}


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_match_the_cpu(model, variant):
    on_gpu = tiny.ours(model(variant), device="cuda")
    tiny.assert_same_logits(on_gpu, tiny.ours(model(variant)), length=600, tolerance=1e-3)


@pytest.mark.parametrize("variant", [*tiny.FAMILIES, "falcon-rw"])
@pytest.mark.parametrize("quant", ["none", "nf4", "int8", "w8a8"])
@pytest.mark.parametrize("dtype", ["auto", "fp16", "fp32"])
def test_it_trains_as_on_the_cpu_and_generates(model, train, cli, variant, quant, dtype):
    flags = {"model": model(variant), "quant": quant, "steps": 12, "checkpointing": "on"}
    found = tiny.losses(run := train(device="cuda", dtype=dtype, **flags))
    assert found[0] == pytest.approx(tiny.losses(train(**flags))[0], rel=0.02)
    assert found[-1] < found[0]
    assert cli("generate", adapter=run, prompt="Item:", max_new_tokens=4, **CUDA).out


@pytest.mark.parametrize("variant", tiny.FAMILIES)
@pytest.mark.parametrize("dtype", ["auto", "fp32"])
def test_the_announced_kernel_needs_no_fallback(model, train, monkeypatch, variant, dtype):
    monkeypatch.setitem(attention.BACKENDS, "flash", [SDPBackend.FLASH_ATTENTION])
    monkeypatch.setitem(attention.BACKENDS, "efficient", [SDPBackend.EFFICIENT_ATTENTION])
    assert len(tiny.losses(train(model=model(variant), device="cuda", dtype=dtype))) == 4


@pytest.mark.parametrize("name", ["adamw8bit", "paged-adamw8bit", "lion", "lion8bit"])
def test_optimisers(train, name):
    found = tiny.losses(train(optimizer=name, rank=96, alpha=48, steps=14, lr=0.003, **CUDA))
    assert found[-1] < found[0]


def test_a_quantised_model_moves_between_devices(model):
    loaded = tiny.ours(model(), quant="nf4", device="cuda")
    before = tiny.logits(loaded, ids := tiny.random_ids(20))
    torch.testing.assert_close(tiny.logits(loaded.cpu(), ids), before, atol=1e-3, rtol=0)
    assert torch.equal(tiny.logits(loaded.cuda(), ids), before)


@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_a_pass_never_waits_for_the_gpu(model, quant):
    add_lora(loaded := tiny.ours(model(), quant=quant, **CUDA))
    batch = make_batch(tiny.random_examples(random.Random(0), 4), loaded.device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (loss := token_losses(loaded.train(), batch).mean()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
