"""The fork guide's family, through the plug-in alone, held to transformers and PEFT."""

import json
import random
import shutil

import pytest
import tiny
import torch

import minilora
from examples.gemma3 import Gemma3
from minilora.core.adapt import trainable

PLUGINS = {"family": Gemma3}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 50.0}
GLOBAL_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 900.0}
GEMMA = {"model_type": "gemma3_text", "num_hidden_layers": 4, "head_dim": 16, "rms_norm_eps": 1e-2}
GEMMA |= {"query_pre_attn_scalar": 50, "sliding_window": 8, "sliding_window_pattern": 3}
GEMMA |= {"rope_parameters": {"sliding_attention": LOCAL_ROPE, "full_attention": GLOBAL_ROPE}}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("gemma"), **GEMMA)
    tiny.edit_json(folder / "config.json", sliding_window_pattern=...)  # Newer configs have none.
    return folder


@pytest.fixture
def edited(gemma, tmp_path):
    def edit(**changes):
        folder = shutil.copytree(gemma, tmp_path / "edited")
        tiny.edit_json(folder / "config.json", **changes)
        return folder

    return edit


def test_logits_match_transformers(gemma):
    tiny.assert_same_logits(tiny.ours(gemma, **PLUGINS), tiny.theirs(gemma), length=600)


def test_the_first_releases_keys_mean_the_same(gemma, edited):
    older = {"rope_theta": 900, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    older |= {"rope_local_base_freq": 50, "sliding_window_pattern": 3}
    folder = edited(layer_types=..., rope_parameters=..., tie_word_embeddings=..., **older)
    tiny.assert_same_logits(tiny.ours(folder, **PLUGINS), tiny.theirs(gemma), length=100)


def test_in_bf16_the_embedding_is_rounded_as_in_transformers(gemma):
    ids = torch.tensor(tiny.random_ids(20))
    expected = tiny.theirs(gemma, dtype=torch.bfloat16).get_input_embeddings()(ids)
    assert torch.equal(tiny.ours(gemma, dtype="bf16", **PLUGINS).embed(ids, ids), expected)


@pytest.mark.parametrize("prefix", [0, 140])
def test_gradients_match_peft_with_shared_prefixes_and_checkpointing(gemma, tmp_path, prefix):
    reference = tiny.peft_adapter(tmp_path, gemma)
    examples = []
    for ids, trained in tiny.random_examples(random.Random(0), 3):
        examples.append(minilora.Example(tiny.random_ids(prefix) + ids, [False] * prefix + trained))
    tiny.their_loss(reference, examples).backward()
    ours = tiny.ours(adapter=tmp_path, **PLUGINS)
    ours.checkpointing = 0.5
    minilora.token_losses(ours, minilora.make_batch(examples)).mean().backward()
    for name, param in trainable(ours).items():
        expected = reference.get_parameter(f"base_model.model.{name}.default.weight").grad
        torch.testing.assert_close(param.grad, expected, rtol=1e-3, atol=1e-5)


def test_greedy_answers_match_transformers_past_the_window(gemma, cli, tmp_path):
    tiny.peft_adapter(tmp_path / "adapter", gemma)
    start = "The same long start of every prompt. " * 3
    prompts = [start + "a", start + "oak and elm"]
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in prompts])
    flags = {"adapter": "adapter", "data": data, "max_new_tokens": 12, "json": True}
    found = [line["response"] for line in cli("generate", plugins=PLUGINS, **flags).json]
    assert found == tiny.their_answers(gemma, "adapter", prompts, 12)


@pytest.mark.parametrize("flags", [{}, {"add_tokens": "Item", "unfreeze": "q_norm"}], ids=str)
def test_a_run_loads_in_peft_and_merges(gemma, train, cli, flags):
    run = train(model=gemma, plugins=PLUGINS, **flags)
    assert "only guessed" not in train.last.err
    ids = [*tiny.random_ids(40), *range(270, tiny.VOCAB)]  # The new token is among the last.
    ours = tiny.ours(adapter=run, **PLUGINS)
    tiny.assert_same_logits(ours, tiny.theirs(gemma, run), ids=ids)
    cli("merge", adapter=run, output="merged", plugins=PLUGINS)
    tiny.assert_same_logits(ours, tiny.theirs("merged"), ids=ids)


def test_qlora_in_bf16_learns(gemma, train):
    losses = tiny.losses(train(model=gemma, plugins=PLUGINS, quant="nf4", dtype="bf16", steps=8))
    assert losses[-1] < 0.8 * losses[0]


def test_a_gpu_without_bf16_gets_fp32_and_is_never_advised_fp16(gemma, model, cli, data):
    flags = {"dry_run": True, "device": "t4", "dtype": "auto", "data": data}
    assert "overflows in fp16" in cli("train", model=gemma, plugins=PLUGINS, **flags).err
    assert "fp16 (this GPU lacks" in cli("train", model=model(), **flags).err
    said = cli("train", model=gemma, plugins=PLUGINS, max_memory=0.1, status=2, **flags).err
    assert "In a new run, try" in said and "--dtype fp16" not in said


def test_without_the_plug_in_the_error_leads_to_the_guide(gemma, refused):
    said = refused("train", model=gemma)
    assert "'gemma3_text' is not supported" in said and "examples/gemma3.py" in said
    assert "docs/forking.md" in said
    assert "gemma3.py" in (tiny.ROOT / "docs/forking.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "change",
    [
        {"final_logit_softcapping": 30.0},
        {"use_bidirectional_attention": True},
        {"layer_types": ["full_attention"]},
        {"sliding_window": "8"},
    ],
    ids=json.dumps,
)
def test_what_it_cannot_compute_is_refused_by_name(edited, refused, change):
    assert next(iter(change)) in refused("train", model=edited(**change), plugins=PLUGINS)
