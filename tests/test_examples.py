import math
import random
import subprocess
import sys

import pytest
import tiny
import torch

import minilora
from examples import dora, dpo, plain_trainer, qwen2
from minilora.lora import lora_layers
from minilora.messages import RunFailed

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
    with pytest.raises(RunFailed, match="custom layer"):
        loaded.save("adapter")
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


def test_the_python_api_agrees_with_the_commands(train, cli, preview):
    run = train(prompt_template="Q: {prompt}\\n", system="Hi.")
    loaded, rows = minilora.load(adapter=run, dtype="bf16", device="cpu"), tiny.some_rows(3)
    assert loaded.encode(rows) == preview(rows, adapter=run)
    assert {p.dtype for p in loaded.model.parameters() if p.requires_grad} == {torch.float32}
    loaded.save("again")
    flags = {"prompt": "a", "max_new_tokens": 5, "dtype": "bf16", "json": True}
    (expected,) = cli("generate", adapter="again", **flags).json
    assert loaded.generate(["a"], max_new_tokens=5) == [expected["response"]]
    for mistake in (
        lambda: loaded.save("again"),
        lambda: loaded.generate("a"),
        lambda: minilora.load(run, lr=1),
    ):
        with pytest.raises(minilora.InputError):
            mistake()


def test_the_e2e_scorer_uses_every_reference(train, tmp_path):
    said = "The Oak is a pub"
    data = tiny.write_rows(tmp_path / "e2e.jsonl", [{"mr": mr, "ref": said} for mr in "ab"])
    run = train(data=data, prompt_template="{mr}\\n", response_template="{ref}", steps=80)
    (tmp_path / "test.csv").write_text(f"mr,ref\na,no\na,{said.upper()}\nb,{said}\n")
    command = [sys.executable, tiny.ROOT / "scripts/score_e2e.py", "test.csv", "--adapter", run]
    assert subprocess.check_output(command, text=True) == "BLEU 100.0 on 2 inputs\n"


def test_saving_over_an_adapter_leaves_nothing_of_it_and_a_failed_save_changes_nothing(
    model, train, tmp_path
):
    run, loaded = train(add_tokens="<new>"), minilora.load(model(), **FP32)
    before = sorted(run.rglob("*"))
    with pytest.raises(RunFailed, match="no adapter"):
        loaded.save(run, overwrite=True)
    with pytest.raises(RunFailed, match="no adapter"):
        loaded.save("new")
    assert sorted(run.rglob("*")) == before and not (tmp_path / "new").exists()
    minilora.add_lora(loaded.model)
    loaded.save(run, overwrite=True)
    assert not (run / "tokenizer.json").exists()
    assert minilora.load(adapter=run, **FP32).model.vocab == loaded.model.vocab


def test_mistakes_in_ones_own_loop_are_refused_and_leave_dropout_on(model):
    loaded = minilora.load(model(), **FP32)
    for settings in ({"rank": 0}, {"alpha": -1}, {"dropout": 1}):
        with pytest.raises(minilora.InputError, match=f"add_lora: {min(settings)}"):
            minilora.add_lora(loaded.model, **settings)
    for masks in ([], [[False, False]], [[True, True]], [[False, True, True]]):
        with pytest.raises(minilora.InputError, match="make_batch"):
            minilora.make_batch([minilora.Example([5, 6], mask) for mask in masks])
    loaded.model.train()
    with pytest.raises(minilora.InputError, match="Shorten"):
        loaded.generate(["zq " * loaded.model.sizes.positions])
    assert loaded.model.training
