"""The text half of a vision checkpoint, held to transformers' model of both halves."""

import functools
import json
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import chats
import peft
import pytest
import seeing
import tiny
import torch
import transformers
from chats import assistant, chat, user
from safetensors.torch import load_file, save_file

import minilora
from minilora.models.load import skeleton
from minilora.models.stream import Weights

EACH = pytest.mark.parametrize("kind", seeing.KINDS)
IDS = [*tiny.random_ids(90, vocab=267), 270, 271]  # The last ones may be new tokens.


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    @functools.cache
    def build(kind, dtype=torch.float32):
        return seeing.write_model(tmp_path_factory.mktemp(kind), kind, dtype)

    return build


def same(ours, theirs):
    tiny.assert_same_logits(ours, theirs, ids=IDS)


def as_its_card_says(run, folder):
    """We run the card's own call."""
    (call,) = re.findall(r"`(PeftModel.*?)`", (run / "README.md").read_text(encoding="utf-8"))
    names = {name: getattr(transformers, name) for name in re.findall(r"AutoModel\w+", call)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|[Uu]nexpected).*")
        return eval(call, names | {"PeftModel": peft.PeftModel, "BASE": folder, "FOLDER": run})


def wild_adapter(folder, base, trained="language_model|lm_head", **settings):
    """One that PEFT wrote on both halves. Only what `trained` matches has left its start."""
    settings = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings
    torch.manual_seed(2)
    wrapped = peft.get_peft_model(seeing.whole(base), peft.LoraConfig(**settings))
    for name, param in wrapped.named_parameters():
        if param.requires_grad and re.search(trained, name):
            param.data += 0.05 * torch.randn_like(param)
    wrapped.save_pretrained(folder)
    return wrapped.eval()


@EACH
def test_logits_match_and_the_other_half_is_never_read(base, kind, monkeypatch):
    read = []
    real = Weights.__getitem__
    monkeypatch.setattr(Weights, "__getitem__", lambda *args: read.append(args[1]) or real(*args))
    same(tiny.ours(base(kind), **seeing.PLUGINS[kind]), seeing.whole(base(kind)))
    stored = seeing.tensors(base(kind))
    assert set(read) == {key for key in stored if "language_model" in key} < set(stored)


@EACH
def test_one_that_todays_transformers_saved_is_read_too(base, kind, tmp_path):
    (reference := seeing.whole(base(kind))).save_pretrained(tmp_path, save_original_format=False)
    tiny.write_tokenizer(tmp_path)
    same(tiny.ours(tmp_path, **seeing.PLUGINS[kind]), reference)


def test_gemmas_config_has_its_published_size_though_it_names_few_sizes():
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    config = {"model_type": "gemma3", "text_config": text | {"num_hidden_layers": 34}}
    built = skeleton(config, seeing.Gemma3)
    assert sum(param.numel() for param in built.parameters()) == 3_880_263_168
    assert built.sizes.positions == 131072


@pytest.mark.parametrize(
    ("kind", "flags"),
    tiny.diagonal_quick(
        list(seeing.KINDS),
        [
            {"targets": ["q_proj", "down_proj"], "layers": [1], "unfreeze": ["norm", "lm_head"]},
            {"add_tokens": "Item"},
            {},
        ],
    ),
    ids=str,
)
def test_the_class_on_the_card_applies_the_adapter_and_a_merge_equals_it(
    base, train, cli, kind, flags
):
    plugins = seeing.PLUGINS[kind]
    run = train(model=base(kind), plugins=plugins, **flags)
    ours = tiny.ours(adapter=run, **plugins)
    change = tiny.logits(ours, IDS) - tiny.logits(seeing.whole(base(kind)), IDS)
    assert change.abs().max() > 0.1
    same(ours, as_its_card_says(run, base(kind)))
    if kind != "mistral3":  # transformers does not count that one as a causal model.
        same(ours, peft.AutoPeftModelForCausalLM.from_pretrained(run))
    is_nested = ["language_model" in key for key in load_file(run / "adapter_model.safetensors")]
    assert any(is_nested) == (kind != "qwen3_5")

    cli("merge", adapter=run, output="merged", plugins=plugins)
    same(ours, seeing.whole("merged"))
    same(ours, tiny.ours("merged", **plugins))
    if kind == "qwen3_5":
        same(ours, tiny.theirs("merged"))
    further = train(adapter=run, model=None, plugins=plugins, steps=1)
    same(tiny.ours(adapter=further, **plugins), as_its_card_says(further, base(kind)))


@EACH
def test_a_merge_is_the_checkpoint_as_it_came(base, train, cli, kind):
    folder = base(kind, torch.bfloat16)
    run = train(model=folder, plugins=seeing.PLUGINS[kind], targets="up_proj")
    cli("merge", adapter=run, output="merged", dtype="auto", plugins=seeing.PLUGINS[kind])
    before, after = seeing.tensors(folder), seeing.tensors("merged")
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        assert after[key].dtype == tensor.dtype
        assert torch.equal(after[key], tensor) != bool(re.search("language_model.*up_proj", key))
    for file in folder.glob("*processor_config.json"):
        assert Path("merged", file.name).read_bytes() == file.read_bytes()
    old, new = (json.loads(Path(place, "config.json").read_text()) for place in (folder, "merged"))
    assert new["model_type"] == kind and new["vision_config"] == old["vision_config"]
    assert new["text_config"]["model_type"] == old["text_config"]["model_type"]
    assert (5 in torch.tensor(new["eos_token_id"])) == (kind == "gemma3")  # It is named outside.
    assert seeing.whole("merged", dtype="auto").dtype == torch.bfloat16


def test_a_merge_still_sees_pictures(base, train, cli):
    from PIL import Image

    folder = base("gemma3")
    run = train(model=folder, plugins=seeing.PLUGINS["gemma3"])
    cli("merge", adapter=run, output="merged", plugins=seeing.PLUGINS["gemma3"])
    asked = {"text": "<boi>What?", "images": Image.effect_noise((8, 8), 50), "return_tensors": "pt"}
    before, after = (
        transformers.AutoProcessor.from_pretrained(place)(**asked) for place in (folder, "merged")
    )
    assert torch.equal(before.input_ids, after.input_ids) and (after.input_ids == 269).sum() == 4
    expected = as_its_card_says(run, folder)(**before).logits
    torch.testing.assert_close(seeing.whole("merged")(**after).logits, expected, atol=1e-4, rtol=0)


def test_a_full_fine_tune_with_a_larger_vocabulary_keeps_both_halves(base, train):
    added = [f"<new{number}>" for number in range(20)]
    run = train(model=base("qwen3_5"), targets="none", unfreeze="all", add_tokens=added, lr=1e-3)
    ours = tiny.ours(run)
    assert ours.vocab > tiny.VOCAB and "mtp.fc.weight" in seeing.tensors(run)
    same(ours, seeing.whole(run))
    same(ours, tiny.theirs(run))


WILD = [
    {},
    {"target_modules": r"model\.language_model\..*\.(q|up)_proj", "exclude_modules": r".*\.1\..*"}
    | {"alpha_pattern": {r".*language_model.*0\.mlp\.up_proj": 40}},
    {"target_modules": ["model.language_model.layers.1.mlp.up_proj", "v_proj"]}
    | {"modules_to_save": ["language_model.norm"], "rank_pattern": {"language_model.*v_proj": 2}},
]


@pytest.mark.parametrize(("kind", "settings"), tiny.diagonal_quick(list(seeing.KINDS), WILD))
def test_an_adapter_that_peft_wrote_on_both_halves(base, train, cli, tmp_path, kind, settings):
    plugins = seeing.PLUGINS[kind]
    reference = wild_adapter(tmp_path / "wild", base(kind), **settings)
    same(tiny.ours(adapter="wild", **plugins), reference)
    cli("merge", adapter="wild", output="merged", plugins=plugins)
    same(seeing.whole("merged"), reference)
    run = train(adapter="wild", model=None, plugins=plugins, steps=1, lr=1e-12)
    same(as_its_card_says(run, base(kind)), reference)


def test_an_adapter_from_before_transformers_moved_the_language_model(base, tmp_path):
    reference = wild_adapter(tmp_path, base("mistral3"), target_modules=["q_proj"])
    weights = load_file(file := tmp_path / "adapter_model.safetensors")
    moved = (".model.model.language_model.", ".model.language_model.model.")
    save_file({key.replace(*moved): tensor for key, tensor in weights.items()}, file)
    tiny.edit_json(
        tmp_path / "adapter_config.json", target_modules=r"language_model\.model.*q_proj"
    )
    same(tiny.ours(adapter=tmp_path), reference)


def test_an_adapter_that_trained_the_vision_half_is_refused(base, refused, tmp_path):
    wild_adapter(tmp_path / "wild", base("qwen3_5"), trained=".")
    assert "vision half too" in refused("merge", adapter="wild", output="merged")


def test_a_quantised_checkpoint_trains_and_merges_only_with_a_dense_tower(base, train, cli):
    for name, skipped in (("packed", []), ("dense tower", ["model.visual"])):
        how = transformers.BitsAndBytesConfig(
            load_in_4bit=True, llm_int8_skip_modules=["lm_head", *skipped]
        )
        seeing.whole(base("qwen3_5"), quantization_config=how, device_map="cpu").save_pretrained(
            name
        )
        tiny.write_tokenizer(Path(name))
        run = train(model=name, steps=1)
        said = cli("merge", adapter=run, output="merged", status=0 if skipped else 2).err
        assert ("vision half" in said) != bool(skipped)
    same(tiny.ours(adapter=run), seeing.whole("merged"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mistral3", "qwen3_5"])
def test_the_small_trainer_reads_one_and_names_its_adapter_rightly(base, train, data, kind):
    flags = {"model": base(kind), "data": data, "steps": 2, "batch_size": 4, "lr": 0.003}
    script = [sys.executable, tiny.ROOT / "examples/small_trainer.py"]
    command = tiny.arguments(script, flags | {"dtype": "fp32", "output": "small"})
    subprocess.run(command, env=tiny.environment(), check=True)
    shutil.copy(train(**flags) / "README.md", "small")
    same(tiny.ours(adapter="small"), as_its_card_says(Path("small"), base(kind)))


def test_a_template_that_only_the_processor_has_is_used(base, preview, tmp_path):
    folder = shutil.copytree(base("mistral3"), tmp_path / "model")
    (folder / "chat_template.json").write_text(
        json.dumps({"chat_template": tiny.TEMPLATES["mistral"]})
    )
    (example,) = preview([chat(user("Hi"), assistant("Yes"))], model=folder)
    assert chats.shown(folder, example) == "<s>[INST] Hi [/INST][[Yes</s>]]"


def test_a_row_with_a_picture_is_refused(base, refused, tmp_path):
    row = chat(user([{"type": "image"}, {"type": "text", "text": "What?"}]), assistant("A cat"))
    data = tiny.write_rows(tmp_path / "pictures.jsonl", [row])
    assert "other than text" in refused("train", model=base("qwen3_5"), data=data)


def test_a_missing_or_stray_tensor_in_the_text_half_is_refused(base, tmp_path):
    folder = shutil.copytree(base("qwen3_5"), tmp_path / "model")
    weights = seeing.tensors(folder)
    stray = {"model.language_model.extra": torch.ones(1)}
    save_file(weights | stray, folder / seeing.SHARD)
    with pytest.raises(minilora.InputError, match=r"unexpected model\.language_model\.extra"):
        tiny.ours(folder)
    del weights["model.language_model.norm.weight"]
    save_file(weights, folder / seeing.SHARD)
    with pytest.raises(minilora.InputError, match=r"no model\.norm\.weight"):
        tiny.ours(folder)
