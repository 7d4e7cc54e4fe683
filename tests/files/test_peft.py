import json
import re

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import minilora
from minilora.core.adapt import trainable
from minilora.errors import RunFailed

WEIGHTS = "adapter_model.safetensors"
TIED = "llama-tied-bias"
SLOW = pytest.mark.slow
SETTINGS = [pytest.param(variant, {}, marks=SLOW) for variant in tiny.VARIANTS] + [
    ("falcon", {}),
    ("llama", {"target_modules": None}),
    ("llama", {"use_dora": True}),
    ("opt", {"use_dora": True, "use_rslora": True, "target_modules": ["v_proj", "fc1"]}),
    pytest.param("llama", {"use_rslora": True, "r": 16, "lora_alpha": 16}, marks=SLOW),
    ("llama", {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"up_proj": 5}}),
    ("llama", {"target_modules": r".*\.1\..*(q|down)_proj"}),
    ("llama", {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    pytest.param("llama", {"target_modules": ["v_proj"], "layers_to_transform": 0}, marks=SLOW),
    ("llama", {"target_modules": ["v_proj"], "exclude_modules": ["0.self_attn.v_proj"]}),
    pytest.param("llama", {"target_modules": ["q_proj", "lm_head"]}, marks=SLOW),
    (TIED, {"target_modules": ["q_proj", "lm_head"]}),
    ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
    ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp"]}),
    (TIED, {"modules_to_save": ["lm_head"]}),
    pytest.param(TIED, {"modules_to_save": ["embed_tokens"]}, marks=SLOW),
    pytest.param(TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}, marks=SLOW),
    (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    pytest.param("llama", {"trainable_token_indices": [9, 3]}, marks=SLOW),
    (TIED, {"trainable_token_indices": [9, 3]}),
    ("llama", {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [4]}}),
]


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(("variant", "settings"), SETTINGS, ids=str)
def test_pefts_adapter_loads_saves_again_and_merges(model, cli, tmp_path, variant, settings):
    ids = [9, 3, 4, *tiny.random_ids(40)]
    reference = tiny.peft_adapter(tmp_path / "theirs", model(variant), **settings)
    loaded = minilora.load(adapter=tmp_path / "theirs", dtype="fp32", device="cpu")
    ours = loaded.model
    tiny.assert_same_logits(ours, reference, ids=ids)
    count = sum(param.numel() for param in trainable(ours).values())
    assert count == reference.get_nb_trainable_parameters()[0]
    loaded.save(tmp_path / "ours")
    tiny.assert_same_logits(tiny.theirs(model(variant), tmp_path / "ours"), reference, ids=ids)
    tiny.assert_same_logits(tiny.ours(adapter=tmp_path / "ours"), reference, ids=ids)
    cli("merge", adapter=tmp_path / "theirs", output="merged")
    tiny.assert_same_logits(tiny.theirs("merged"), reference, ids=ids)


def test_an_older_bin_adapter_loads(model, tmp_path):
    reference = tiny.peft_adapter(tmp_path, model())
    torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    tiny.assert_same_logits(tiny.ours(adapter=tmp_path), reference)


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"peft_type": "IA3"},
        {"layer_replication": [[0, 1]]},
        {"alora_invocation_tokens": [1]},
        {"target_parameters": ["mlp.up_proj.weight"]},
    ],
    ids=str,
)
def test_other_maths_is_refused_by_name(model, refused, tmp_path, change):
    tiny.peft_adapter(tmp_path, model())
    tiny.edit_json(tmp_path / "adapter_config.json", **change)
    named = "lora_magnitude_vector is missing" if "use_dora" in change else f"{change} is not"
    assert named in refused("generate", adapter=tmp_path, prompt="a")


def test_an_alpha_that_would_overflow_is_refused(model, refused, tmp_path):
    tiny.peft_adapter(tmp_path, model())
    tiny.edit_json(tmp_path / "adapter_config.json", lora_alpha=10**30)
    assert f"lora_alpha is {10**30}, but" in refused("generate", adapter=tmp_path, prompt="a")


@pytest.mark.parametrize("spelt", [1.0, True])
def test_a_token_id_counts_by_its_value(model, tmp_path, spelt):
    reference = tiny.peft_adapter(tmp_path, model(TIED), trainable_token_indices=[1])
    tiny.edit_json(tmp_path / "adapter_config.json", trainable_token_indices=[spelt])
    tiny.assert_same_logits(tiny.ours(adapter=tmp_path), reference)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda t: {k.removeprefix("base_model."): v for k, v in t.items()}, "lora_A is missing"),
        (
            lambda t: {k: v for k, v in t.items() if ".1.mlp.up" not in k},
            "model.layers.1.mlp.up_proj.lora_A is missing",
        ),
        (lambda t: t | {"base_model.model.extra.lora_A.weight": torch.ones(1)}, "unexpected"),
        (lambda t: {k: v.T.contiguous() for k, v in t.items()}, "it must be [4, "),
        (lambda t: {k: v * torch.nan for k, v in t.items()}, "NaN"),
        (lambda t: {}, "Copy the whole adapter"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(model, refused, tmp_path, edit, named):
    tiny.peft_adapter(tmp_path, model())
    save_file(
        edit({k: v.clone() for k, v in load_file(tmp_path / WEIGHTS).items()}), tmp_path / WEIGHTS
    )
    assert named in refused("generate", adapter=tmp_path, prompt="a")


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize("variant", tiny.first_quick(["llama", TIED]))
def test_a_resized_adapter_needs_its_tokenizer(model, refused, train, tmp_path, variant):
    reference = tiny.peft_adapter(folder := tmp_path / "a", model(variant), vocab=296)
    assert "296 rows, and the model's 288" in refused("generate", adapter=folder, prompt="a")
    tiny.write_tokenizer(folder)
    tiny.assert_same_logits(tiny.ours(adapter=folder), reference)
    further = train(model=None, adapter=folder)  # its frozen extra rows must travel on
    tiny.assert_same_logits(tiny.ours(adapter=further), tiny.theirs(model(variant), further, 296))


def test_our_adapter_refuses_another_vocabulary(train, refused, tmp_path):
    other = tiny.write_model(tmp_path / "other", vocab_size=300)
    message = refused("generate", adapter=train(), model=other, prompt="a")
    assert "288" in message and "300" in message


def test_training_from_an_adapter_starts_at_step_0_with_its_shape(train):
    first = train(targets=["v_proj", "up_proj"], unfreeze="norm", dropout=0.2, steps=10)
    second = train(adapter=first, model=None)
    assert tiny.metrics(second)[0]["step"] == 1 and tiny.losses(second)[0] < tiny.losses(first)[0]
    assert load_file(first / WEIGHTS).keys() == load_file(second / WEIGHTS).keys()
    configs = [json.loads((run / "adapter_config.json").read_text()) for run in (first, second)]
    assert configs[0] == configs[1]
    for flags in ({"rank": 8}, {"alpha": 1}, {"targets": "q_proj"}):
        train(adapter=first, status=2, **flags)
        assert "training starts from it. Drop" in train.last.err
    train(adapter=first, output=first, overwrite=True, status=2)
    assert (first / WEIGHTS).stat().st_mode == (first / "run.toml").stat().st_mode


@pytest.mark.parametrize("variant", tiny.first_quick(["llama", "opt-post-norm", "falcon"]))
def test_chosen_layers_alone_are_adapted_and_peft_loads_them(train, tmp_path, variant):
    base = tiny.write_model(tmp_path / "deep", variant, num_hidden_layers=12)
    run = train(model=base, layers=["1", "9-10"], steps=2)
    assert json.loads((run / "adapter_config.json").read_text())["layers_to_transform"] == [
        1,
        9,
        10,
    ]
    reference = tiny.theirs(base, run)
    adapted = [name for name, _ in reference.named_modules() if name.endswith("lora_A")]
    assert {re.search(r"\.(\d+)\.", name)[1] for name in adapted} == {"1", "9", "10"}
    assert 2 * len(adapted) == len(load_file(run / WEIGHTS))
    tiny.assert_same_logits(tiny.ours(adapter=run), reference)


def test_layers_in_any_spelling_and_on_a_later_run(train, cli, model, data, at_step):
    at_step(3, tiny.stop)
    run = train(layers="1", status=1)
    assert (
        "--layers [1] -> [0, 1]"
        in cli("train", output=run, resume=True, layers="0,1", status=2).err
    )
    cli("train", output=run, resume=True)
    usual = {"data": data, "dry_run": True, "device": "cpu"}
    for layers in (1, "1-1", [1, "1"], range(1, 2)):
        assert minilora.train(adapter=run, layers=layers, **usual).folder is None
    with pytest.raises(minilora.InputError, match="--layers differs from the adapter's own"):
        minilora.train(adapter=run, layers=0, **usual)
    assert load_file(train(adapter=run) / WEIGHTS).keys() == load_file(run / WEIGHTS).keys()


def test_saving_nothing_is_an_error(model, tmp_path):
    with pytest.raises(RunFailed, match="no adapter"):
        minilora.load(model(), device="cpu").save(tmp_path)
