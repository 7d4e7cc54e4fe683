"""Each recipe runs with only its model, data and length swapped, and its plan fits its card."""

import json
import re
import tomllib

import pytest
import tiny
import transformers

LLAMA = tiny.LLAMA_7B
MISTRAL = LLAMA | {"model_type": "mistral", "intermediate_size": 14336, "sliding_window": None}
FALCON = {"model_type": "falcon", "hidden_size": 4544, "num_hidden_layers": 32}
FALCON |= {"num_attention_heads": 71, "vocab_size": 65024}
OPT = {"model_type": "opt", "hidden_size": 768, "num_hidden_layers": 12, "ffn_dim": 3072}
OPT |= {"num_attention_heads": 12, "vocab_size": 50272}
SMOLLM2 = LLAMA | {"hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
GUANACO = {"text": "### Human: Say ok. ### Assistant: ok"}
ALPACA = {"instruction": "Say ok.", "input": "", "output": "ok"}
RECIPES = {  # the real model's config, and a row of its data
    "opt-125m-int8": (OPT, {"author": "nobody", "quote": "Slow is smooth."}),
    "llama-7b-qlora": (LLAMA, GUANACO),
    "falcon-7b-qlora": (FALCON, GUANACO),
    "llama-7b-new-tokens": (LLAMA, ALPACA),
    "mistral-7b-alpaca": (MISTRAL, ALPACA),
    "e2e": (SMOLLM2, {"mr": "name[Oak]", "ref": "The Oak."}),
    "banking77": (SMOLLM2, {"text": "Where is my card?", "category": "card_arrival"}),
}


def rows(row, tmp_path, repeat=1):
    last = list(row)[-1]
    row = row | {last: row[last] * repeat}
    many = [{key: f"{n} {cell}" for key, cell in row.items()} for n in range(20)]
    return tiny.write_rows(tmp_path / "data.jsonl", many)


def test_no_recipe_is_left_out():
    assert {path.stem for path in (tiny.ROOT / "configs").glob("*.toml")} == set(RECIPES)


@pytest.mark.parametrize("name", tiny.first_quick(list(RECIPES), 2))
def test_it_trains_reloads_and_generates(cli, model, tmp_path, name):
    (about, row), recipe = RECIPES[name], tiny.ROOT / f"configs/{name}.toml"
    base, flags = model(about["model_type"]), {"data": rows(row, tmp_path), "dtype": None}
    if "new-tokens" in name:
        extended = transformers.AutoTokenizer.from_pretrained(base)
        extended.add_tokens(["Say", *(f"<{n}>" for n in range(30))])
        flags["tokenizer"] = extended.save_pretrained("mine") and "mine"
    cli("train", recipe, model=base, steps=12, output="run", **flags)
    assert tiny.losses(tmp_path / "run")[-1] < tiny.losses(tmp_path / "run")[0]
    assert cli(
        "generate", recipe, model=base, adapter="run", max_new_tokens=2, json=True, **flags
    ).json


@pytest.mark.parametrize("name", tiny.first_quick(list(RECIPES), 2))
def test_its_plan_fits_its_hardware_at_full_length(cli, tmp_path, name):
    (about, row), recipe = RECIPES[name], tiny.ROOT / f"configs/{name}.toml"
    tiny.write_tokenizer(tmp_path / "m")
    (tmp_path / "m/config.json").write_text(json.dumps(about))
    flags = {"device": re.search(r"# Hardware: (\S+)", recipe.read_text())[1], "dtype": None}
    flags["max_length"] = tomllib.loads(recipe.read_text()).get("max_length", 1024)
    data = rows(row, tmp_path, repeat=600)
    (plan,) = cli("train", recipe, model="m", data=data, dry_run=True, json=True, **flags).json
    assert plan["fits"]
    assert plan["attention"] == ("tiled" if flags["device"] == "cpu" else "efficient")
    assert plan["grad_scaler"] == (flags["device"] not in ("a100", "cpu"))


@pytest.mark.parametrize("name", RECIPES)
def test_it_names_its_own_rate_and_length_of_training(name):
    settings = tomllib.loads((tiny.ROOT / f"configs/{name}.toml").read_text())
    assert isinstance(settings["lr"], float) and settings.keys() & {"steps", "epochs"}
