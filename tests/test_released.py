"""What users stored with format version 1 opens whole, and its losses still hold.

The files and figures in `stored/v1` never change. These tests use only the commands and the
public names, so no change to the package's layout is a reason to edit them.
"""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import load_file

import minilora

STORED = tiny.ROOT / "tests/stored/v1"
GOLDEN = json.loads((STORED / "golden.json").read_text())
CURVES = {"finished": GOLDEN["llama"], "stopped": GOLDEN["nf4"]}
WEIGHTS = "adapter_model.safetensors"
TEMPLATE = "chat_template.jinja"
ROUNDING = 1e-4  # another CPU adds in another order
HELD_OUT = (0, 6, 7, 11, 17)  # the rows that the stored runs evaluated on


@pytest.fixture(autouse=True)
def stored(tmp_path):
    """A copy in the current folder, whose recorded paths point into the copy."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    for path in [*tmp_path.rglob("run.toml"), *tmp_path.rglob("adapter_config.json")]:
        path.write_text(path.read_text().replace("/stored", tmp_path.as_posix()))


def assert_curves(run, golden):
    for key, expected in golden.items():
        assert tiny.losses(run, key) == pytest.approx(expected, rel=ROUNDING)


def held_out_loss(cli, tmp_path, **source):
    rows = (tmp_path / "rows.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "held.jsonl").write_text("".join(rows[n] for n in HELD_OUT))
    (result,) = cli("evaluate", data="held.jsonl", json=True, **source).json
    return result["loss"]


@pytest.mark.parametrize("family", ["opt", "llama", "mistral", "falcon"])
def test_golden_losses(cli, tmp_path, family):
    flags = {"steps": 8, "batch_size": 4, "lr": 0.01, "rank": 4, "alpha": 12}
    flags |= {"data": "rows.jsonl", "eval_fraction": 0.2, "eval_every": 2}
    # A new run gives these tokenizers another first token, so we ask for version 1's rules.
    (tmp_path / "old.toml").write_text(f'format_version = 1\ndata = "{flags.pop("data")}"')
    cli("train", "old.toml", model=f"models/{family}", output="new", **flags)
    assert_curves(tmp_path / "new", GOLDEN[family])


@pytest.mark.parametrize(
    ("adapter", "expected"),
    [
        ("finished", GOLDEN["llama"]["eval_loss"][-1]),
        ("finished/best", min(GOLDEN["llama"]["eval_loss"])),
        ("saved", GOLDEN["llama"]["eval_loss"][-1]),
        ("stopped/best", GOLDEN["nf4"]["eval_loss"][2]),
    ],
)
def test_an_adapter_loads_and_merges_with_the_loss_that_it_had(cli, tmp_path, adapter, expected):
    assert held_out_loss(cli, tmp_path, adapter=adapter) == pytest.approx(expected, rel=ROUNDING)
    cli("merge", adapter=adapter, output="new")
    assert held_out_loss(cli, tmp_path, model="new") == pytest.approx(expected, rel=ROUNDING)


def test_whole_models_load_with_the_loss_that_they_had(cli, tmp_path):
    expected = {
        "merged": GOLDEN["llama"]["eval_loss"][-1],
        "full": tiny.losses(tmp_path / "full", "eval_loss")[-1],
    }
    for name, loss in expected.items():  # both were rounded to bf16
        assert held_out_loss(cli, tmp_path, model=name) == pytest.approx(loss, rel=5e-3)


def test_the_python_api_loads_the_new_tokens(tmp_path):
    loaded = minilora.load(adapter="stopped", dtype="fp32", device="cpu")
    (example,) = loaded.encode([{"prompt": "Item", "completion": "<new>"}])
    added = json.loads((tmp_path / "stopped/tokenizer.json").read_text())["added_tokens"][-2:]
    assert [token["content"] for token in added] == ["Item", "<new>"]
    assert all(token["id"] in example.ids for token in added)


def test_a_stopped_run_resumes_onto_the_unbroken_curve(cli, tmp_path):
    assert len(tiny.losses(tmp_path / "stopped")) == 5
    assert "Resuming after step 5" in cli("train", output="stopped", resume=True).err
    assert_curves(tmp_path / "stopped", CURVES["stopped"])
    last = held_out_loss(cli, tmp_path, adapter="stopped")
    assert last == pytest.approx(GOLDEN["nf4"]["eval_loss"][-1], rel=ROUNDING)


@pytest.mark.parametrize(("run", "file"), [("finished", WEIGHTS), ("full", "model.safetensors")])
def test_resuming_a_finished_run_keeps_its_weights(cli, tmp_path, run, file):
    cli("train", output=run, resume=True, dtype=None)
    for name in (f"{run}/{file}", f"{run}/best/{file}"):
        torch.testing.assert_close(load_file(name), load_file(STORED / name), rtol=0, atol=0)
    assert tiny.metrics(tmp_path / run, "step") == tiny.metrics(STORED / run, "step")


@pytest.mark.parametrize("run", CURVES)
def test_run_toml_repeats_the_run_elsewhere_and_in_place(cli, tmp_path, run):
    cli("train", f"{run}/run.toml", output="again")
    assert_curves(tmp_path / "again", CURVES[run])
    cli("train", f"{run}/run.toml", overwrite=True)
    assert_curves(tmp_path / run, CURVES[run])


@pytest.mark.parametrize("old", ["finished", "stopped", "full", "saved"])
def test_overwriting_leaves_nothing_of_the_old_result(train, tmp_path, old):
    def names(folder):
        return {path.relative_to(folder) for path in folder.rglob("*")}

    fresh = train()
    train(output=tmp_path / old, overwrite=True)
    assert names(tmp_path / old) == names(fresh)
    assert (tmp_path / old / WEIGHTS).read_bytes() == (fresh / WEIGHTS).read_bytes()


@pytest.mark.parametrize("old", ["stopped", "full", "saved"])
def test_saving_from_python_overwrites_too(cli, tmp_path, old):
    loaded = minilora.load(adapter="finished", dtype="fp32", device="cpu")
    loaded.save(old, overwrite=True)
    visible = {path.name for path in (tmp_path / old).glob("[!.]*")}
    assert visible == {path.name for path in (STORED / "saved").iterdir()} | {TEMPLATE}
    last = held_out_loss(cli, tmp_path, adapter=old)
    assert last == pytest.approx(GOLDEN["llama"]["eval_loss"][-1], rel=ROUNDING)


@pytest.mark.parametrize("weights", ["finished", "stopped/best", "full"])
def test_evaluate_finds_the_rows_that_a_run_held_out_and_trained_on(cli, tmp_path, weights):
    source = {"model" if weights == "full" else "adapter": weights}
    (result,) = cli("evaluate", json=True, **source).json
    assert result["loss"] == pytest.approx(held_out_loss(cli, tmp_path, **source), rel=ROUNDING)
    assert "of which 0 are in the run's" in cli("evaluate", data="held.jsonl", **source).out
