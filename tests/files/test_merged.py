import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

import minilora
from minilora.files import merged as writer


@pytest.mark.parametrize("variant", tiny.first_quick(list(tiny.FAMILIES)))
@pytest.mark.parametrize("quant", ["nf4", "int8"])
def test_qlora_merges_into_the_weights_it_saw_or_the_originals_on_request(
    model, train, cli, variant, quant
):
    run = train(model=model(variant), quant=quant)
    cli("merge", adapter=run, output="seen")
    cli("merge", adapter=run, output="original", quant="none")
    tiny.assert_same_logits(tiny.theirs("seen"), tiny.ours(adapter=run))
    tiny.assert_same_logits(tiny.theirs("original"), tiny.theirs(model(variant), run))
    with pytest.raises(AssertionError):
        tiny.assert_same_logits(tiny.theirs("seen"), tiny.theirs("original"))


def test_w8a8_merges_into_weights_that_are_rotated_back(model, train, cli):
    run = train(quant="w8a8")
    cli("merge", adapter=run, output="seen")
    cli("merge", adapter=run, output="original", quant="none")
    seen, original = (load_file(f"{name}/model.safetensors") for name in ("seen", "original"))
    name = "model.layers.1.mlp.down_proj.weight"
    assert 0.001 < (seen[name] - original[name]).norm() / original[name].norm() < 0.01
    ids = tiny.random_ids(40)
    merged, trained = (tiny.logits(m, ids) for m in (tiny.theirs("seen"), tiny.ours(adapter=run)))
    assert (merged - trained).norm() < 0.05 * trained.norm()


def test_the_update_is_added_in_fp32_and_rounded_once(model, train, cli):
    base = load_file(model() / "model.safetensors")
    update = load_file((run := train()) / "adapter_model.safetensors")
    cli("merge", adapter=run, output="merged", dtype="bf16")
    merged, path = load_file("merged/model.safetensors"), "model.layers.1.mlp.up_proj"
    a, b = (update[f"base_model.model.{path}.lora_{x}.weight"].double() for x in "AB")
    exact = base[f"{path}.weight"] + 3 * b @ a
    assert ((merged[f"{path}.weight"] - exact).abs() <= exact.abs() / 2**7).all()  # one step
    assert (
        merged.keys() == base.keys() and tiny.theirs("merged", dtype="auto").dtype == torch.bfloat16
    )


def test_evaluating_and_saving_leave_the_base_bit_identical(train, model):
    loaded = minilora.load(adapter=train(), dtype="fp32", device="cpu")
    loaded.generate(["a"], max_new_tokens=2)
    loaded.save("adapter")
    loaded.save("merged", merged=True)
    after = {
        name.replace(".base.", "."): value for name, value in loaded.model.state_dict().items()
    }
    for name, value in load_file(model() / "model.safetensors").items():
        assert torch.equal(after[name], value)


def test_shards_are_written_while_later_layers_are_still_unread(train, cli, monkeypatch, tmp_path):
    run, real, held = train(), writer.all_weights, []

    def watched(model, layers):
        for item in real(model, layers):
            held.append(sum(not next(layer.parameters()).is_meta for layer in model.layers))
            yield item

    monkeypatch.setattr(writer, "SHARD_BYTES", 60_000)
    monkeypatch.setattr(writer, "all_weights", watched)
    cli("merge", adapter=run, output="merged")
    index = json.loads((tmp_path / "merged/model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3 and max(held) == 1
    tiny.assert_same_logits(tiny.theirs("merged"), tiny.ours(adapter=run))


def test_an_earlier_model_is_replaced_only_on_request_and_never_its_source(
    model, train, cli, refused
):
    cli("merge", adapter=(run := train()), output="merged")
    assert "--overwrite" in refused("merge", adapter=run, output="merged")
    assert "would replace" in refused("merge", adapter=run, output=model(), overwrite=True)
    cli("merge", adapter=run, output="merged", overwrite=True, dtype="fp16")
    assert tiny.theirs("merged", dtype="auto").dtype == torch.float16
