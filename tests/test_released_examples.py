"""The examples of the first release, exactly as they were, still run and are still right."""

import math
import random

import pytest
import tiny
import torch
from stored.v1_examples import dora, dpo, plain_trainer, qwen2

import minilora
from minilora.core.adapt import lora_layers
from minilora.models.load import FAMILIES

FP32 = {"dtype": "fp32", "device": "cpu"}


@pytest.mark.parametrize("variant", ["llama", "opt"])
def test_the_plain_trainer_has_the_real_ones_losses(model, train, tmp_path, variant):
    rows = [{"prompt": row["prompt"], "response": row["completion"]} for row in tiny.some_rows(40)]
    flags = {"rank": 16, "alpha": 32, "targets": ["q_proj", "v_proj"], "lr": 1e-3, "warmup": 0}
    data = tiny.write_rows(tmp_path / "40.jsonl", rows)
    run = train(model=model(variant), data=data, steps=10, no_shuffle=True, **flags)
    assert plain_trainer.train(model(variant), rows, 10) == pytest.approx(
        tiny.losses(run), abs=1e-4
    )


def test_dora_has_pefts_logits_and_gradients(model, tmp_path):
    reference = tiny.peft_adapter(tmp_path / "a", model("llama-tied-bias"), use_dora=True)
    loaded = minilora.load(model("llama-tied-bias"), **FP32)
    minilora.add_lora(loaded.model, rank=4, alpha=12, layer=dora.DoRALinear)
    pairs = []
    for path, layer in lora_layers(loaded.model).items():
        other = reference.base_model.model.get_submodule(path)
        parts = (other.lora_A, other.lora_B, other.lora_magnitude_vector)
        pairs += zip(
            layer.parameters(recurse=False), (p.default.weight for p in parts), strict=True
        )
    for ours, theirs in pairs:
        ours.data.copy_(theirs)
    examples = tiny.random_examples(random.Random(0), 2)
    minilora.token_losses(loaded.model, minilora.make_batch(examples)).mean().backward()
    tiny.their_loss(reference, examples).backward()
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-4)
    loaded.save("merged", merged=True)
    tiny.assert_same_logits(tiny.theirs("merged"), reference)
    loaded.save("adapter")
    tiny.assert_same_logits(tiny.ours(adapter="adapter", layer=dora.DoRALinear), reference)
    first, *_, last = dora.main(model())
    assert last < first


def test_qwen2_matches_transformers(tmp_path):
    folder = tiny.write_model(tmp_path / "qwen2", model_type="qwen2", tie_word_embeddings=True)
    loaded = minilora.load(folder, family=qwen2.Qwen2, **FP32)
    tiny.assert_same_logits(loaded.model, tiny.theirs(folder))


def test_dpo_is_its_equation_and_learns(model, tmp_path):
    reference = tiny.peft_adapter(tmp_path / "a", model())
    examples = tiny.random_examples(random.Random(0), 1)

    def likelihood(which, example):
        return -tiny.their_loss(which, [example]).item() * sum(example.trained)

    gains = [likelihood(reference, e) - likelihood(tiny.theirs(model()), e) for e in examples]
    expected = [math.log1p(math.exp(0.1 * (gains[n + 1] - gains[n]))) for n in (0, 2)]
    found = dpo.dpo_loss(minilora.load(adapter=tmp_path / "a", **FP32).model, examples)
    assert found.item() == pytest.approx(sum(expected) / 2, abs=1e-4)
    first, *_, last = dpo.main(model())
    assert first == pytest.approx(math.log(2), abs=1e-3) and last < first


def test_a_family_that_is_added_to_the_table_reaches_the_commands(train, monkeypatch, tmp_path):
    folder = tiny.write_model(tmp_path / "qwen2", model_type="qwen2")
    monkeypatch.setitem(FAMILIES, "qwen2", qwen2.Qwen2)
    run = train(model=folder)
    tiny.assert_same_logits(tiny.ours(adapter=run), tiny.theirs(folder, run))
