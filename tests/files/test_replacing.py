"""While one result replaces another, a kill loses neither, and nobody loads parts of both."""

import errno
import json
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import tiny
from tiny import assert_same_run

import minilora
from minilora.files import merged

OLD = {"add_tokens": "<new>", "eval_fraction": 0.2, "steps": 2}
NEW = {"rank": 2, "eval_fraction": 0.2, "eval_every": 2}
ENTRIES = {"adapter_config.json", "config.json"}  # Without one, no program loads a folder.


def kills_during(command, folder):
    """Copies of `folder`, as a kill at each instant of `command` would leave it."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, Path("kills", str(len(copies))), symlinks=True))

    with tiny.at_every_instant(copy):
        command()
    return copies


@pytest.fixture
def replacement(request, train, cli, monkeypatch, tmp_path):
    """A folder with a result and the user's notes, and a command that replaces that result."""
    folder = tmp_path / "folder"
    if request.param == "format 1":
        shutil.copytree(tiny.STORED / "stopped", folder)
    elif request.param == "merge":
        cli("merge", adapter=train(**OLD), output=folder)
        monkeypatch.setattr(merged, "SHARD_BYTES", 100_000)  # so the new weights have other names
    else:
        train(output=folder, **OLD)
    tiny.write_files(folder, "notes.txt", "best/notes.txt")
    if request.param in ("run", "format 1"):
        return folder, lambda: train(output=folder, overwrite=True, **NEW)
    adapter = train(rank=2)
    if request.param == "merge":
        return folder, lambda: cli("merge", adapter=adapter, output=folder, overwrite=True)
    loaded = minilora.load(adapter=adapter, device="cpu")
    return folder, lambda: loaded.save(folder, overwrite=True)


def loadable(files, subfolder):
    """What a program reads of the adapter or the model in `subfolder`, if it finds one."""
    paths = {Path(name): content for name, content in files.items()}
    inside = {path.name: content for path, content in paths.items() if path.parent == subfolder}
    read = {name for name in inside if name.endswith((".json", ".jinja", ".safetensors"))}
    return {name: inside[name] for name in read} if read & ENTRIES else None


def is_moving(folder):
    path = folder / ".minilora-files.json"
    return path.exists() and json.loads(path.read_text())["source"]


@pytest.mark.parametrize(
    "replacement",
    ["merge", "save", *(pytest.param(n, marks=pytest.mark.slow) for n in ("run", "format 1"))],
    indirect=True,
)
def test_a_kill_at_any_instant_leaves_the_old_result_or_the_new(replacement, train):
    folder, command = replacement
    old = tiny.contents(folder)
    copies = kills_during(command, folder)
    new = tiny.contents(folder)
    found = [tiny.contents(copy) for copy in copies]
    assert old != new and old in found and new in found
    for copy, files in zip(copies, found, strict=True):
        for part in (Path(), Path("best")):
            assert loadable(files, part) in (None, loadable(old, part), loadable(new, part))
        if not is_moving(copy):
            assert files in (old, new)
            continue
        train(output=copy, status=2)  # Even a command that is refused finishes the move.
        assert "holds earlier results" in train.last.err and tiny.contents(copy) == new
        listed = json.loads((copy / ".minilora-files.json").read_text())["files"]
        assert listed.keys() - {".minilora-best.json"} == new.keys() - {
            "notes.txt",
            "best/notes.txt",
        }


def test_a_command_that_reads_finishes_a_move_that_was_cut_short(train, cli):
    run = train(**OLD)
    cuts = []

    def copy():
        has_old_log = len(tiny.losses(run)) == OLD["steps"]
        if is_moving(run) and has_old_log and not (run / "adapter_config.json").exists():
            cuts.append(shutil.copytree(run, f"cut{len(cuts)}"))

    with tiny.at_every_instant(copy):
        train(output=run, overwrite=True, **NEW)
    for read in (
        lambda at: cli("generate", adapter=at / "best", prompt="a", max_new_tokens=3).out,
        lambda at: cli("evaluate", adapter=at, json=True).json[0]["loss"],
        lambda at: cli("compare", at, run).out.count("rank"),
        lambda at: cli("train", output=at, resume=True).err.count("Resuming after step 4"),
    ):
        cut = Path(cuts.pop()).resolve()
        assert read(cut) == read(run)
        assert_same_run(cut, run)


def test_a_move_that_an_earlier_minilora_left_as_links_is_finished(train, cli):
    run, new = train(), train(rank=2)
    listing = json.loads((new / ".minilora-files.json").read_text())
    shutil.copytree(new, run / ".minilora-next")
    tiny.edit_json(run / ".minilora-files.json", incoming=listing["files"], source=".minilora-next")
    (run / ".minilora-links").mkdir()
    (run / ".minilora-links/shown").symlink_to("../.minilora-next")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (run / name).unlink()
        (run / name).symlink_to(f".minilora-links/shown/{name}")
    cli("merge", adapter=run, output="merged")
    assert tiny.contents(run) == tiny.contents(new)
    assert not any(path.is_symlink() for path in run.rglob("*"))


def test_the_old_result_remains_if_the_new_files_are_deleted_before_they_move(train):
    run = train()
    before = tiny.contents(run)
    tiny.edit_json(run / ".minilora-files.json", incoming={"a": "b"}, source=".minilora-next")
    train(output=run, status=2)
    assert tiny.contents(run) == before and not is_moving(run)


@pytest.mark.slow
def test_a_kill_at_any_instant_of_a_run_resumes_exactly(train):
    whole, run = train(**NEW), train(**OLD)
    copies = kills_during(lambda: train(output=run, overwrite=True, save_every=3, **NEW), run)
    started = [copy for copy in copies if (copy / ".minilora-next/run.toml").exists()]
    for copy in started + [copy for copy in copies if is_moving(copy) and copy not in started]:
        assert_same_run(whole, train(output=copy, resume=True, **NEW))


def test_a_file_put_in_the_way_of_a_cut_short_move_survives(train):
    run, loaded = train(), minilora.load(adapter=train(add_tokens="<new>"), device="cpu")
    copies = kills_during(lambda: loaded.save(run, overwrite=True), run)
    copy = next(copy for copy in copies if is_moving(copy))
    theirs = tiny.write_files(copy, "tokenizer.json")
    train(output=copy, overwrite=True, status=2)
    assert "tokenizer.json is not" in train.last.err
    assert tiny.contents(copy).items() >= theirs.items()


def test_a_failed_replacement_costs_nothing(train, at_step):
    run, limits = train(**OLD), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = tiny.contents(run)
    train(output=run, overwrite=True, lr=2e9, clip=0, dtype="fp16", status=1, **NEW)
    assert "diverged" in train.last.err and tiny.contents(run) == before
    at_step(3, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1])))
    try:
        train(output=run, overwrite=True, status=1, **NEW)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in train.last.err and tiny.contents(run) == before


@pytest.mark.parametrize("name", tiny.first_quick(["SIGINT", "SIGTERM", "SIGHUP"]))
def test_a_stopped_replacement_leaves_the_result_and_resumes(train, cli, at_step, hangups, name):
    whole, run = train(**NEW), train(**OLD)
    before = tiny.contents(run)
    at_step(3, lambda: signal.raise_signal(getattr(signal, name)))
    train(output=run, overwrite=True, status=1, **NEW)
    assert tiny.contents(run) == before and "--resume" in train.last.err
    assert "after step 3" in cli("train", output=run, resume=True).err
    assert_same_run(whole, run)


def test_a_replacement_that_saved_nothing_is_to_be_started_again(train, monkeypatch):
    whole, run = train(**NEW), train(**OLD)
    before = tiny.contents(run)
    real = os.replace

    def replace(source, target):
        if str(target).endswith("run.toml"):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        train(output=run, overwrite=True, status=1, **NEW)
    assert "the same command again" in train.last.err and "--resume" not in train.last.err
    assert tiny.contents(run) == before
    assert_same_run(whole, train(output=run, overwrite=True, **NEW))


@pytest.mark.parametrize("checkpointed", [True, False])
def test_resume_takes_the_replacement_until_that_is_deleted(train, cli, at_step, checkpointed):
    old = NEW | {"rank": 3}
    at_step(2, tiny.stop)
    run = train(status=1, **old)
    at_step(3, tiny.crash)
    train(output=run, overwrite=True, save_every=int(checkpointed), status=1, **NEW)
    given_up = shutil.copytree(run, Path("given up"), ignore=lambda *_: [".minilora-next"])
    assert "to give it up, delete it" in cli("train", output=run, resume=True).err
    assert_same_run(train(**NEW), run)
    cli("train", output=given_up, resume=True)
    assert_same_run(train(**old), given_up)
