import errno
import fcntl
import os

import tiny

from minilora.config import Config
from minilora.output import claim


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


def test_overwrite_spares_files_that_only_share_a_name_with_results(train, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    train(output=tmp_path, overwrite=True)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_folder_that_cannot_be_written_is_refused_before_the_model_is_read(refused, data):
    assert "Cannot write to" in refused("train", model=".", output=data / "run")


def test_two_runs_cannot_share_a_folder(train, tmp_path):
    with claim(Config(output="run")):
        train(output="run", resume=True, status=2)
        assert "Another run" in train.last.err
    assert tiny.losses(train(output=tmp_path / "run"))


def test_a_drive_with_no_locks_and_no_sync_works(train, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "fsync", unsupported)
    assert (train() / "checkpoint/state.pt").exists() and "no file locks" in train.last.err
