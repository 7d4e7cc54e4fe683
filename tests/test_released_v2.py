"""Runs of format version 2 keep their own rate, epochs, length and held-out rows.

The files and figures in `stored/v2` never change.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import tiny
import torch

STORED = tiny.ROOT / "tests/stored/v2"
GOLDEN = json.loads((STORED / "golden.json").read_text())
CORRECTED = "its rows now give other tokens"
ROUNDING = 1e-4  # another CPU adds in another order


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    shutil.copytree(tiny.STORED / "models/llama", tmp_path / "models/llama")
    for path in [*tmp_path.rglob("run.toml"), *tmp_path.rglob("adapter_config.json")]:
        path.write_text(path.read_text().replace("/stored", tmp_path.as_posix()))


def assert_curves(run, name):
    for key, expected in GOLDEN[name].items():
        assert tiny.losses(run, key) == pytest.approx(expected, rel=ROUNDING)


@pytest.mark.parametrize("name", ["rows", "chats", "pairs"])
def test_a_run_resumes_and_repeats_onto_its_curve_and_is_then_version_3(cli, tmp_path, name):
    cli("train", f"{name}/run.toml", output="again")
    assert CORRECTED not in cli("train", output=name, resume=True, lr="auto").err
    cli("train", f"{name}/run.toml", output="once more")
    for run in (tmp_path / name, tmp_path / "again", tmp_path / "once more"):
        assert_curves(run, name)
        files = ("minilora.json", ".minilora-files.json", ".minilora-best.json")
        stored = [json.loads((run / file).read_text()) for file in files]
        stored += [tomllib.loads((run / "run.toml").read_text())]
        stored += [torch.load(run / "checkpoint/state.pt")]
        assert {one["format_version"] for one in stored} == {3}


def test_a_finished_run_is_scored_on_its_own_rows_and_merges(cli):
    expected = pytest.approx(GOLDEN["rows"]["eval_loss"][-1], rel=ROUNDING)
    assert cli("evaluate", adapter="finished", json=True).json[0]["loss"] == expected
    cli("merge", adapter="finished", output="merged")
    tiny.assert_same_logits(tiny.ours("merged"), tiny.theirs("models/llama", "finished"))


@pytest.mark.parametrize("name", ["thoughts", "labels"])
def test_a_run_whose_tokens_were_corrected_goes_on_with_todays(cli, tmp_path, name):
    assert CORRECTED in cli("evaluate", adapter=name).err
    assert CORRECTED in cli("train", output=name, resume=True).err
    cli("train", f"{name}/run.toml", output="again")
    found, again = (tiny.losses(tmp_path / run, "trained_tokens") for run in (name, "again"))
    assert found[3:] == again[3:] and found[:3] != again[:3]
    assert tiny.losses(tmp_path / name)[:3] == pytest.approx(GOLDEN[name]["loss"][:3])
    assert CORRECTED not in cli("train", output=name, resume=True).err


def test_other_rows_are_still_refused(refused, tmp_path):
    lines = (tmp_path / "rows.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "rows.jsonl").write_text("".join(lines[5:]))
    assert "data changed" in refused("train", output="rows", resume=True)


def test_going_on_from_it_holds_out_the_same_rows(cli, tmp_path):
    flags = {"data": "rows.jsonl", "ignore_columns": "mood", "max_length": 128, "steps": 1}
    cli("train", adapter="finished", output="next", **flags)
    first = tiny.losses(tmp_path / "next", "eval_loss")[0]
    assert first == pytest.approx(GOLDEN["rows"]["eval_loss"][-1], rel=ROUNDING)


def test_with_other_data_its_settings_get_todays_rules(cli, refused):
    assert "'mood'" in refused("train", "rows/run.toml", data="rows.jsonl", output="new")
    cli("train", "rows/run.toml", data="chats.jsonl", output="new", steps=1)
    assert "# old_split is not set" in Path("new/run.toml").read_text()
