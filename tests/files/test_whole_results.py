"""What is saved holds all that was learnt, and all that another program needs of it."""

import html
import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file


@pytest.mark.parametrize(("dtype", "lr"), [("bfloat16", 2e-5), ("float16", 2e-6)])
def test_a_merge_keeps_an_update_far_below_a_step_of_the_bases_dtype(train, cli, dtype, lr):
    folder = tiny.write_model(Path("base"), intermediate_size=4000).resolve()
    weights = folder / "model.safetensors"
    base = {name: w.to(getattr(torch, dtype)) for name, w in load_file(weights).items()}
    save_file(base, weights, metadata={"format": "pt"})
    tiny.edit_json(folder / "config.json", dtype=dtype)
    run = train(model=folder, lr=lr)
    for output in ("a", "b"):
        cli("merge", adapter=run, output=output, dtype=None)
    assert tiny.contents("a") == tiny.contents("b")

    merged, lora = load_file("a/model.safetensors"), load_file(run / "adapter_model.safetensors")
    name = "model.layers.1.mlp.up_proj"
    a, b = (lora[f"base_model.model.{name}.lora_{x}.weight"].double() for x in "AB")
    before, update = base[f"{name}.weight"], 3 * b @ a

    def kept(weight):
        assert weight.dtype == before.dtype
        return ((weight.double() - before.double()) * update).sum() / update.square().sum()

    assert kept((before + update).to(before.dtype)) < 0.4  # to nearest
    assert kept(merged[f"{name}.weight"]) == pytest.approx(1, abs=0.05)
    for other in ("model.norm.weight", "model.embed_tokens.weight"):
        assert torch.equal(merged[other], base[other])


def test_a_merge_has_the_bases_pieces_and_gives_no_token_types(train, cli, copy):
    (base := copy()).joinpath("tokenizer.model").write_bytes(b"pieces")
    run = train(model=base, add_tokens="<new>")
    for _ in range(2):
        cli("merge", adapter=run, output="merged", overwrite=True)
    assert Path("merged/tokenizer.model").read_bytes() == b"pieces"
    settings = json.loads(Path("merged/tokenizer_config.json").read_text())
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("more", [{}, {"add_tokens": "<new>"}], ids=str)
def test_an_adapter_has_the_merges_template_and_does_not_take_it_for_the_models(
    train, cli, refused, data, more
):
    run = train(system="Be brief.", prompt_template="Q: {prompt}", **more)
    cli("merge", adapter=run, output="merged")
    template = (run / "chat_template.jinja").read_text()
    assert template == Path("merged/chat_template.jinja").read_text()
    assert "Be brief." in template and "Q: " in template
    assert "has none" in refused("preview", adapter=run, data=data, chat_template="model")


def test_a_files_name_stays_text_in_the_card(train, data):
    name = "a|b\n# <img src=x> [c](d) *e* _f_ `g` &amp;.jsonl"
    card = (train(data=shutil.copy(data, name)) / "README.md").read_text()
    (cell,) = [
        line.split("|")[2].strip() for line in card.splitlines() if line.startswith("| Data")
    ]
    assert html.unescape(cell) == name and not set(cell) & set("<>[]*_`")


def test_tokens_cannot_be_added_to_a_whole_head_and_the_remedy_works(train, cli):
    start = train(unfreeze="lm_head")
    tokens = [f"<t{n}>" for n in range(30)]
    train(adapter=start, add_tokens=tokens, status=2)
    assert "a whole lm_head" in train.last.err and "merge it" in train.last.err
    cli("merge", adapter=start, output="merged")
    train(model="merged", add_tokens=tokens)


def test_an_ordinary_token_is_no_stop(train, cli, copy):
    folder = copy("falcon-rw", "bytes")
    hash_sign = tiny.tokenizer_spec("bytes")["model"]["vocab"]["#"]
    for name in ("config.json", "generation_config.json"):
        tiny.edit_json(folder / name, eos_token_id=hash_sign)
    data = tiny.write_rows(Path("a.jsonl"), [{"prompt": "a", "completion": "C#7"}])
    run = train(model=folder, data=data, steps=60)
    assert cli("generate", adapter=run, prompt="a").out == "C#7\n"
    cli("merge", adapter=run, output="merged")
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("merged", name).read_text())["eos_token_id"] == tiny.EOS


def test_a_spelling_that_llama_cpp_would_hide_is_named_before_training(train):
    train(add_tokens=["<|cmd|>", "<go>"], dry_run=True)
    assert "spelt like <|cmd|>" in train.last.err
