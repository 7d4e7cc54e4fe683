"""What a command may replace in its --output, and what it must leave alone."""

import errno
import fcntl
import json
import os
import shlex
import shutil
import time
from pathlib import Path

import filelock
import pytest
import tiny
from tiny import STORED

import minilora

WEIGHTS = "adapter_model.safetensors"
HELD_OUT = {"eval_fraction": 0.2, "eval_every": 2}
FULL = {"targets": "none", "unfreeze": "norm"}


def test_earlier_results_are_kept_until_a_run_is_sure_to_start(train):
    run = train(eval_fraction=0.2)
    for name in ("notes.txt", "README.md"):
        (run / name).write_text("mine")
    before = tiny.losses(run)
    train(output=run, status=2)
    assert "--resume" in train.last.err and "--overwrite" in train.last.err
    train(output=run, overwrite=True, targets="nothing", status=2)
    assert tiny.losses(run) == before and (run / "best").exists()
    train(output=run, overwrite=True, steps=2)
    assert len(tiny.losses(run)) == 2 and not (run / "best").exists()
    assert (run / "notes.txt").read_text() == (run / "README.md").read_text() == "mine"


@pytest.mark.parametrize("listed", [True, False])
def test_overwrite_removes_our_files_and_only_those(train, cli, data, listed):
    run = train(report_to="tensorboard" if listed else None, add_tokens="<new>", **HELD_OUT)
    if not listed:  # as after `cp -r run/* elsewhere`
        (run / ".minilora-files.json").unlink()
        (run / ".minilora-best.json").unlink()
    notes = [f"{folder}/notes.txt" for folder in ("best", "checkpoint", "tensorboard")]
    lookalikes = ["config.json", "chat_template.jinja", "README.md"]
    lookalikes += ["model.safetensors"] if listed else []
    theirs = tiny.write_files(run, *notes, *lookalikes, ".lock", ".partial/a", "adapter_model.bin")
    train(output=run, overwrite=True, rank=2)
    fresh = tiny.contents(train(rank=2))
    del fresh["README.md"]
    after = tiny.contents(run)
    assert after.keys() == fresh.keys() | theirs.keys() and after[WEIGHTS] == fresh[WEIGHTS]
    assert after.items() >= theirs.items()


def test_results_copied_into_a_run_without_a_list_are_the_users(train):
    run = train()
    (run / ".minilora-files.json").unlink()
    shutil.copytree(STORED / "merged", run, dirs_exist_ok=True)
    shutil.copytree(STORED / "saved", run / "best")
    train(output=run, overwrite=True, steps=2)
    assert tiny.contents(run).items() >= tiny.contents(STORED / "merged").items()
    assert tiny.contents(run / "best") == tiny.contents(STORED / "saved")


def test_a_tokenizer_beside_an_adapter_is_not_mistaken_for_its_own(train, preview, data, tmp_path):
    tiny.write_tokenizer(tmp_path / "run", "bytes")
    run = train(output=tmp_path / "run", overwrite=True)
    assert preview(data, adapter=run) == preview(data)


@pytest.mark.parametrize(
    "mode", tiny.first_quick([{"overwrite": True}, {"resume": True}, {}]), ids=str
)
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("adapter_config.json", {}),
        ("metrics.jsonl", {}),
        ("checkpoint", {}),
        ("best", HELD_OUT),
        (f"best/{WEIGHTS}", HELD_OUT),
        ("tensorboard", {"report_to": "tensorboard"}),
        ("tokenizer.json", {"add_tokens": "<new>"}),
        ("chat_template.jinja", FULL),
    ],
)
def test_a_taken_name_is_refused_before_any_weights_are_read(
    train, copy, tmp_path, name, flags, mode
):
    base = copy()
    (base / "model.safetensors").write_bytes(b"damaged")
    theirs = tiny.write_files(tmp_path / "run", name)
    train(model=base, output=tmp_path / "run", status=2, **flags | mode)
    assert f"{tmp_path / 'run' / name} is not " in train.last.err
    assert tiny.contents(tmp_path / "run") == theirs
    assert not list((tmp_path / "run").glob(".*"))


def test_a_file_that_the_user_edited_is_theirs(train):
    run = train(**HELD_OUT)
    with open(run / "best/README.md", "a") as card:
        card.write("\nWhat I learnt.\n")
    card = (run / "best/README.md").read_text()
    train(output=run, overwrite=True, rank=2, **HELD_OUT)
    assert (run / "best/README.md").read_text() == card and "README.md is yours" in train.last.err
    for name in (WEIGHTS, "loss.svg", "run.toml"):
        theirs = tiny.write_files(run, name)
        train(output=run, overwrite=True, status=2)
        assert f"{run / name} is not one of" in train.last.err
        assert tiny.contents(run).items() >= theirs.items()
        (run / name).unlink()


def test_other_weights_in_best_keep_the_files_that_they_need(train):
    run = train(**HELD_OUT)
    shutil.copy(train(seed=1) / WEIGHTS, run / "best")
    before = tiny.contents(run)
    train(output=run, overwrite=True, status=2)  # which would write no best/, and clear the old one
    assert f"{run / 'best' / WEIGHTS} is not one of" in train.last.err
    assert tiny.contents(run) == before


def test_an_edited_run_toml_repeats_in_place_and_keeps_its_comments(train, cli):
    settings = train() / "run.toml"
    edited = settings.read_text().replace("steps = 4", "steps = 2  # four were too many")
    settings.write_text(edited)
    cli("train", settings, overwrite=True)
    assert len(tiny.losses(settings.parent)) == 2 and settings.read_text() == edited


def test_a_name_taken_during_the_run_costs_no_step(train, cli, at_step, tmp_path):
    whole, run = train(**HELD_OUT), tmp_path / "run"
    at_step(2, lambda: tiny.write_files(run, "best/format.jinja"))
    train(output=run, status=1, **HELD_OUT)
    (run / "best/format.jinja").rename("mine")
    assert "Resuming after step 2" in cli(*shlex.split(train.last.err.splitlines()[-1])[1:]).err
    tiny.assert_same_run(whole, run)


@pytest.mark.parametrize("writer", ["train", "merge", "save"])
@pytest.mark.parametrize("source", ["merged", "models/opt"])
def test_another_model_or_an_unmarked_merge_is_never_replaced(
    train, refused, model, tmp_path, writer, source
):
    folder = shutil.copytree(STORED / source, tmp_path / "other")
    if writer == "save":
        with pytest.raises(minilora.InputError) as error:
            minilora.load(model(), device="cpu").save(folder, merged=True, overwrite=True)
        message = str(error.value)
    else:
        message = refused(writer, adapter=train(), output=folder, overwrite=True)
    assert f"{folder} holds a model" in message
    assert tiny.contents(folder) == tiny.contents(STORED / source)


def test_a_merge_replaces_only_a_merge(train, cli, refused, model, tmp_path):
    run, other, full = train(**HELD_OUT), train(), train(**FULL | HELD_OUT)
    tiny.peft_adapter(tmp_path / "peft", model())
    old = shutil.copytree(STORED / "finished", tmp_path / "old")
    for target in (run / "best", other, full, full / "best", tmp_path / "peft", old, old / "best"):
        before = tiny.contents(target)
        for flags in ({}, {"overwrite": True}):
            message = refused("merge", adapter=run, output=target, **flags)
            assert str(target) in message and "--overwrite" not in message
        assert tiny.contents(target) == before
    cli("merge", adapter=run, output=run / "merged")
    theirs = tiny.write_files(run / "merged", "README.md", "model.gguf")
    cli("merge", adapter=other, output=run / "merged", overwrite=True)
    tiny.assert_same_logits(tiny.theirs(run / "merged"), tiny.ours(adapter=other))
    assert tiny.contents(run / "merged").items() >= theirs.items()


def test_saving_from_python_replaces_any_listed_result(train, cli, tmp_path):
    loaded = minilora.load(adapter=(first := train()), dtype="fp32", device="cpu")
    cli("merge", adapter=first, output="merged")
    loaded.save("fresh")
    for target in (train(**HELD_OUT), train(**FULL | HELD_OUT) / "best", tmp_path / "merged"):
        theirs = tiny.write_files(target, "notes.txt")
        loaded.save(target, overwrite=True)
        assert tiny.contents(target) == tiny.contents("fresh") | theirs


def test_nothing_is_removed_or_replaced_through_a_link(train, at_step, tmp_path):
    at_step(2, tiny.stop)
    run = train(status=1, **HELD_OUT)
    (run / "checkpoint").rename("elsewhere")
    (run / "checkpoint").symlink_to(tmp_path / "elsewhere")
    train(output=run, resume=True, **HELD_OUT)  # checkpoints may live on a larger disk
    train(output=run, overwrite=True, status=2)
    assert f"{run / 'checkpoint'} is not a plain folder" in train.last.err
    minilora.load(adapter=train(), device="cpu").save(run, overwrite=True)
    assert os.listdir("elsewhere") == ["state.pt"]


@pytest.mark.parametrize(
    "change", [{"files": {"../rows.jsonl": None}}, {"source": ".."}, {"files": 5}], ids=str
)
def test_a_list_that_reaches_outside_or_is_damaged_is_refused(train, data, change):
    tiny.edit_json((run := train(**HELD_OUT)) / ".minilora-files.json", **change)
    train(output=run, overwrite=True, status=2)
    assert ".minilora-files.json is truncated or damaged" in train.last.err and data.exists()
    (run / ".minilora-files.json").unlink()  # which is the remedy that it gives
    assert len(tiny.losses(train(output=run, overwrite=True, steps=2, **HELD_OUT))) == 2


def test_an_adapters_record_cannot_steer_a_command(train, refused):
    victim, downloaded = train(), train()
    before = tiny.contents(victim)
    record = json.loads((downloaded / "minilora.json").read_text())
    steering = {"output": str(victim), "overwrite": True, "eval-data": "secret.jsonl", "lr": 9}
    tiny.edit_json(downloaded / "minilora.json", settings=record["settings"] | steering)
    for command in ("merge", "train"):
        assert "minilora.json does not take output" in refused(command, adapter=downloaded)
    assert tiny.contents(victim) == before
    for damage in ({"settings": 5}, {"settings": {}, "date": "last week"}):
        tiny.edit_json(downloaded / "minilora.json", **damage)
        assert "minilora.json is" in refused("generate", adapter=downloaded, prompt="a")


def test_a_copied_run_toml_never_touches_the_original(train, cli, refused, at_step, tmp_path):
    at_step(2, tiny.stop)
    original = train(status=1)
    before = tiny.contents(original)
    copy = shutil.copytree(original, tmp_path / "copy")
    assert "Resuming after step 2" in cli("train", "copy/run.toml", resume=True).err
    assert len(tiny.losses(copy)) == 4
    cli("train", "copy/run.toml", overwrite=True, steps=3)
    assert len(tiny.losses(copy)) == 3
    cli("train", "copy/run.toml")
    assert len(list(Path("runs").glob("*/run.toml"))) == 1
    shutil.copy(original / "run.toml", "run.toml")
    assert "run.toml is not one of" in refused("train", "run.toml", overwrite=True)
    assert tiny.contents(original) == before


def test_a_copy_of_an_older_run_toml_still_names_the_original(train, cli, refused, tmp_path):
    original = train()
    with open(original / "run.toml", "a") as file:
        file.write(f"output = '{original}'\n")
    before = tiny.contents(original)
    shutil.copytree(original, "copy")
    for mode in ("overwrite", "resume"):
        assert "Add --output" in refused("train", "copy/run.toml", **{mode: True})
    edited = (original / "run.toml").read_text() + "overwrite = true\n"
    Path("run.toml").write_text(edited, encoding="utf-16", newline="\r\n")  # as Notepad can save it
    assert "Add --output" in refused("train", "run.toml")
    cli("train", output="copy", resume=True)
    assert tiny.contents(original) == before
    cli("train", "run.toml", output=original, steps=3)
    assert len(tiny.losses(original)) == 3


def test_a_hand_written_file_still_overwrites_the_output_that_it_names(cli, model, data, tmp_path):
    Path("run.toml").write_text(f"model = '{model()}'\ndata = '{data}'\noutput = 'out'")
    for steps in (1, 2):
        cli("train", "run.toml", overwrite=True, steps=steps, eval_fraction=0)
        assert len(tiny.losses(tmp_path / "out")) == steps


def test_runs_started_in_one_second_get_a_folder_each(train, monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "noon")
    for steps in (1, 2):
        train(output=None, steps=steps)
    assert [len(tiny.losses(run)) for run in sorted(Path("runs").iterdir())] == [1, 2]


def test_a_folder_that_cannot_be_written_is_refused_before_the_model_is_read(refused, data):
    assert "Cannot write to" in refused("train", model=".", output=data / "run")


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with filelock.FileLock("run/.minilora-lock"):
        train(output="run", resume=True, status=2)
        assert "Another run" in train.last.err
    assert tiny.losses(train(output=tmp_path / "run"))


def test_a_drive_with_no_locks_and_no_sync_works(train, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "fsync", unsupported)
    assert (train() / "checkpoint/state.pt").exists() and "no file locks" in train.last.err
