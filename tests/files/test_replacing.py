"""While one result replaces another, the folder holds a whole one at every instant."""

import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import tiny
from tiny import assert_same_run

import minilora
from minilora.formats import merged
from minilora.formats.run_folder.owner import hold

OLD = {"add_tokens": "<new>", "eval_fraction": 0.2, "steps": 2}
NEW = {"rank": 2, "eval_fraction": 0.2, "eval_every": 2}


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


@pytest.mark.parametrize(
    ("replacement", "links"),
    [
        ("format 1", True),
        ("merge", True),
        ("save", True),
        ("save", False),
        pytest.param("run", True, marks=pytest.mark.slow),
        pytest.param("run", False, marks=pytest.mark.slow),
        pytest.param("merge", False, marks=pytest.mark.slow),
    ],
    indirect=["replacement"],
)
def test_a_kill_at_any_instant_leaves_the_old_result_or_the_new(replacement, monkeypatch, links):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:  # as on Windows, where the next command has to complete the move
        monkeypatch.setattr(os, "symlink", unsupported)
    folder, command = replacement
    old = tiny.contents(folder)
    copies = kills_during(command, folder)
    new = tiny.contents(folder)
    found = [tiny.contents(copy) for copy in copies]
    assert old != new and old in found and new in found
    assert all(files in (old, new) for files in found) == links
    for copy in copies:
        with hold(copy) as held:
            files = tiny.contents(copy)
            assert files in (old, new)
            assert set(held.results()) == files.keys() - {"notes.txt", "best/notes.txt"}
        assert not any(path.is_symlink() for path in copy.rglob("*"))


@pytest.mark.parametrize("stride", [23, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_instant_of_a_run_resumes_exactly(train, stride):
    whole, run = train(**NEW), train(**OLD)
    copies = kills_during(lambda: train(output=run, overwrite=True, save_every=3, **NEW), run)
    started = [copy for copy in copies if (copy / ".minilora-next/run.toml").exists()]
    for copy in started[::-stride]:
        assert_same_run(whole, train(output=copy, resume=True, **NEW))


def test_a_file_put_in_the_way_of_a_cut_short_move_survives(train, refused, tmp_path):
    run, loaded = train(), minilora.load(adapter=train(add_tokens="<new>"), device="cpu")
    copies = kills_during(lambda: loaded.save(run, overwrite=True), run)
    copy = next(copy for copy in copies if (copy / ".minilora-links").exists())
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


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_stopped_replacement_leaves_the_result_and_resumes(train, cli, at_step, hangups, name):
    whole, run = train(**NEW), train(**OLD)
    before = tiny.contents(run)
    at_step(3, lambda: signal.raise_signal(getattr(signal, name)))
    train(output=run, overwrite=True, status=1, **NEW)
    assert tiny.contents(run) == before and "--resume" in train.last.err
    assert "after step 3" in cli("train", output=run, resume=True).err
    assert_same_run(whole, run)


@pytest.mark.parametrize("file", ["run.toml", "state.pt"])
def test_a_replacement_that_saved_nothing_is_to_be_started_again(train, monkeypatch, file):
    whole, run = train(**NEW), train(**OLD)
    before = tiny.contents(run)
    real = os.replace

    def replace(source, target):
        if str(target).endswith(file):
            raise OSError(errno.ENOSPC, "No space left on device")
        real(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace)
        train(output=run, overwrite=True, status=1, **NEW)
    assert "the same command again" in train.last.err and "--resume" not in train.last.err
    assert tiny.contents(run) == before
    assert_same_run(whole, train(output=run, overwrite=True, **NEW))


@pytest.mark.parametrize(
    ("checkpointed", "flags", "resumed"),
    [(True, None, "new"), (False, None, "old"), (False, "new", "new"), (True, "old", "old")],
)
def test_which_run_resumes_after_a_replacement_crashed(
    train, cli, at_step, checkpointed, flags, resumed
):
    settings = {"old": NEW | {"rank": 3}, "new": NEW}
    at_step(2, tiny.stop)
    run = train(status=1, **settings["old"])
    at_step(3, tiny.crash)
    train(output=run, overwrite=True, save_every=int(checkpointed), status=1, **NEW)
    if flags:
        train(output=run, resume=True, **settings[flags])
    else:
        cli("train", output=run, resume=True)
    assert_same_run(train(**settings[resumed]), run)
