"""What is particular to Qwen. Its variants in tiny.py are in all the families' parity tests."""

import json
from pathlib import Path

import chats
import pytest
import tiny
import torch
import transformers
import trl
from chats import assistant, chat, user

from minilora.models.load import FAMILIES
from minilora.system.hub import locate

TEMPLATES = Path(trl.__file__).with_name("chat_templates")


@pytest.mark.parametrize("variant", ["qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("settings", "windows"),
    [
        ({"use_sliding_window": False}, [None, None]),
        ({"use_sliding_window": ...}, [None, None]),
        ({"max_window_layers": 0}, [8, 8]),
        ({"max_window_layers": 1}, [None, 8]),
        ({"max_window_layers": ...}, [None, None]),
        ({"sliding_window": None}, [None, None]),
    ],
    ids=str,
)
def test_which_layers_have_a_window_in_a_config_with_no_layer_types(
    copy, variant, settings, windows
):
    older = {"layer_types": ..., "use_sliding_window": True, "sliding_window": 8}
    tiny.edit_json((folder := copy(variant)) / "config.json", **older | settings)
    ours = tiny.ours(folder)
    assert [pattern.window for pattern in ours.layer_patterns()] == windows
    tiny.assert_same_logits(ours, tiny.theirs(folder))


def test_one_local_layer_is_enough_to_rule_out_a_kernel_that_takes_no_mask(model, refused, data):
    said = refused("train", model=model("qwen2-window"), data=data, attention="tiled")
    assert "takes no mask" in said


@pytest.mark.parametrize(
    "change",
    [
        {"use_sliding_window": "no"},
        {"sliding_window": 0},
        {"max_window_layers": "all"},
        {"layer_types": ["sliding_attention"]},
        {"layer_types": ["full_attention", "linear_attention"]},
    ],
    ids=str,
)
def test_a_bad_window_is_refused_by_name(copy, refused, change):
    tiny.edit_json((folder := copy("qwen2-window")) / "config.json", **change)
    assert f": {next(iter(change))} " in refused("train", model=folder)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3"])
def test_absent_keys_mean_what_they_mean_in_transformers(kind):
    sizes = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 80}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.device("meta"):
        models = FAMILIES[kind](sizes), transformers.AutoModelForCausalLM.from_config(config)
    ours, theirs = ({name: p.shape for name, p in m.named_parameters()} for m in models)
    assert ours == theirs and models[0].sizes.positions == config.max_position_embeddings


@pytest.mark.parametrize(
    ("variant", "template", "answer"),
    [
        ("qwen2", "qwen2_5", "ok ok<|im_end|>"),
        ("qwen2", "qwen2_5_base", "ok ok<|im_end|>"),
        ("qwen3", "qwen3", "<think>\n\n</think>\n\nok ok<|im_end|>"),
        ("qwen3", "qwen3_instruct_2507", "ok ok<|im_end|>"),
    ],
)
def test_a_real_template_is_trained_and_travels_into_the_merged_model(
    copy, preview, train, cli, tmp_path, variant, template, answer
):
    folder = copy(variant, "bytes")
    source = (TEMPLATES / f"{template}.jinja").read_text(encoding="utf-8")
    # Qwen has no BOS, and its base models' EOS is not the token that ends a turn.
    tiny.write_tokenizer(folder, "bytes", chat_template=source, bos_token=None)
    chats.add_tokens(folder, ["<think>", "</think>"], special=False)
    rows = [chat(user(f"Item {n}"), assistant("ok ok")) for n in range(8)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt, whole = (
        tokenizer.apply_chat_template(turns, add_generation_prompt=len(turns) == 1).input_ids
        for turns in (rows[0]["messages"][:1], rows[0]["messages"])
    )
    (example,) = preview(rows[:1], model=folder)
    assert chats.trained(folder, [example]) == [answer]
    assert example.ids == whole[: len(example.ids)] and example.trained.index(True) == len(prompt)

    run = train(model=folder, data=tiny.write_rows(tmp_path / "chats.jsonl", rows), steps=1)
    cli("merge", adapter=run, output="merged")
    merged = transformers.AutoTokenizer.from_pretrained("merged")
    assert (
        merged.apply_chat_template([user("Item 0")], add_generation_prompt=True).input_ids == prompt
    )
    stops = json.loads(Path("merged/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in stops


def test_that_qwens_tokenizer_joins_accents_is_said(copy, preview):
    folder = copy("qwen3", "bytes")
    tiny.edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"})
    preview([{"prompt": "Where?", "response": "Cafe\u0301"}], model=folder)
    assert "this tokenizer changes" in preview.last.err


def test_aliases_follow_each_makers_own_names():
    assert locate("qwen2.5-0.5b") == "Qwen/Qwen2.5-0.5B"
    assert locate("Qwen2.5-7B-Instruct") == "Qwen/Qwen2.5-7B-Instruct"
    assert locate("qwen3-0.6b") == "Qwen/Qwen3-0.6B"
    assert locate("qwen3-4b-base") == "Qwen/Qwen3-4B-Base"
    assert locate("falcon3-1b") == locate("falcon3-1b-base") == "tiiuae/Falcon3-1B-Base"
    assert locate("falcon3-10b-instruct") == "tiiuae/Falcon3-10B-Instruct"
