import json
import os

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file


def take_weights(folder):
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_are_found_by_their_index_and_a_decoy_is_not_read(model, copy, name):
    weights, where = take_weights(folder := copy()), {}
    save = torch.save if name.endswith(".bin") else save_file
    for n in range(3):
        part = {key: weights[key] for key in list(weights)[n::3]}
        save(part, folder / f"{n}-{name}")
        where |= dict.fromkeys(part, f"{n}-{name}")
    (folder / f"{name}.index.json").write_text(json.dumps({"weight_map": where}))
    (folder / "consolidated.safetensors").write_text("not weights")
    tiny.assert_same_logits(tiny.ours(folder), tiny.theirs(model()))


@pytest.mark.parametrize("zipped", [True, False])
def test_opt_as_published_in_fp16_bin_with_no_prefix_and_a_repeated_head(model, copy, zipped):
    weights = take_weights(folder := copy("opt"))
    weights = {key.removeprefix("model."): value.half() for key, value in weights.items()}
    weights["lm_head.weight"] = weights["decoder.embed_tokens.weight"]
    torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert (loaded := tiny.ours(folder)).tied
    tiny.assert_same_logits(loaded, tiny.theirs(model("opt")).half().float())


def test_a_head_that_differs_from_its_tied_embedding_is_kept(model, copy, capsys):
    tiny.edit_json((folder := copy()) / "config.json", tie_word_embeddings=True)
    tiny.assert_same_logits(tiny.ours(folder), tiny.theirs(model()))
    assert "both are kept" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.norm.weight": None}, "no model.norm.weight"),
        ({"lm_head.weight": None}, "no lm_head.weight"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(80)}, "unexpected model.layers.0.mlp.up"),
        ({"model.norm.weight": torch.ones(47)}, "[47]"),
        ({"model.embed_tokens.weight": torch.ones(300, 48)}, "[300, 48]"),
    ],
)
def test_weights_that_do_not_fit_the_config(copy, refused, data, change, named):
    weights = take_weights(folder := copy()) | change
    weights["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)  # old, and harmless
    save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    assert named in refused("evaluate", model=folder, data=data)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("share", [0, 0.01, 0.99])
def test_a_truncated_file(copy, refused, data, name, share):
    weights = take_weights(folder := copy())
    (torch.save if name.endswith(".bin") else save_file)(weights, folder / name)
    os.truncate(folder / name, int(share * (folder / name).stat().st_size))
    assert f"{name} is truncated" in refused("train", model=folder, data=data)
    assert not os.path.exists("runs")


def test_a_pickle_that_holds_code_is_not_run(copy, refused, data, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    take_weights(folder := copy())
    torch.save({"x": Payload()}, folder / "pytorch_model.bin")
    assert "never run" in refused("evaluate", model=folder, data=data)
    assert not (tmp_path / "ran").exists()


REAL = {  # configs as published, with the parameter counts of transformers
    "opt-125m": (
        {"model_type": "opt", "hidden_size": 768, "num_hidden_layers": 12, "ffn_dim": 3072},
        {"num_attention_heads": 12, "vocab_size": 50272},
        (["q_proj", "v_proj"], 589_824, 125_829_120),
    ),
    "falcon-7b": (
        {"model_type": "falcon", "hidden_size": 4544, "num_hidden_layers": 32},
        {"num_attention_heads": 71, "num_kv_heads": 71, "vocab_size": 65024},
        (["all-linear"], 32_636_928, 6_921_720_704 + 32_636_928),
    ),
}


@pytest.mark.parametrize("name", REAL)
def test_parameter_counts_need_no_weights(cli, tmp_path, name):
    first, second, (targets, trainable, total) = REAL[name]
    tiny.write_tokenizer(tmp_path / "m")
    (tmp_path / "m/config.json").write_text(json.dumps(first | second))
    result = cli("train", model="m", targets=targets, device="h100", dry_run=True, json=True)
    assert (result.json[0]["trainable"], result.json[0]["parameters"]) == (trainable, total)
    assert f"{trainable:,} trainable of {total:,}" in result.err
