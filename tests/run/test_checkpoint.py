import os
import random
import resource
import shlex
import signal
import subprocess
import sys
import time

import pytest
import tiny
import torch
from tiny import assert_same_run, crash

CHECKPOINT = "checkpoint/state.pt"
WEIGHTS = "adapter_model.safetensors"
USUAL = {"steps": 12, "batch_size": 5, "dropout": 0.2, "eval_fraction": 0.1, "eval_every": 3}
CASES = {
    "fp32": {},
    "fp16": {"dtype": "fp16"},
    "w8a8": {"quant": "w8a8", "dtype": "bf16"},
    "8bit": {"optimizer": "adamw8bit", "rank": 96, "quant": "nf4", "lr": 0.001},
    "tokens": {"add_tokens": "Item", "unfreeze": "norm", "dtype": "bf16", "master_dtype": "bf16"},
}


@pytest.mark.parametrize(
    ("number", "case"),
    [
        (signal.SIGINT, "fp32"),
        (signal.SIGTERM, "fp16"),
        pytest.param(signal.SIGHUP, "w8a8", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "8bit", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "tokens", marks=pytest.mark.slow),
    ],
)
def test_a_signal_finishes_the_step_and_the_printed_command_resumes_exactly(
    train, cli, at_step, hangups, case, number
):
    whole = train(**USUAL | CASES[case])
    at_step(7, lambda: os.kill(os.getpid(), number))
    broken = train(status=1, **USUAL | CASES[case])
    assert tiny.metrics(broken)[-1]["step"] == 7
    cli(*shlex.split(train.last.err.splitlines()[-1])[1:], dtype=None)
    assert_same_run(whole, broken)


@pytest.mark.parametrize(
    ("flags", "said"), [({"save_every": 4}, "after step 8"), ({}, "from step 0")]
)
def test_after_a_crash_each_step_is_logged_once(train, at_step, flags, said):
    whole = train(**USUAL)
    at_step(11, crash)
    broken = train(status=1, **USUAL | flags)
    with open(broken / "metrics.jsonl", "a") as file:
        file.write('{"step": 11, "lo')
    train(output=broken, resume=True, **USUAL)
    assert said in train.last.err
    train(output=broken, resume=True, **USUAL)  # a finished run stays as it is
    assert_same_run(whole, broken)


def test_time_alone_brings_a_checkpoint(train, at_step, monkeypatch):
    monkeypatch.setattr("minilora.commands.train.CHECKPOINT_SECONDS", 0)
    at_step(3, crash)
    assert torch.load(train(status=1) / CHECKPOINT)["step"] == 2


def test_changes_are_named_and_a_moved_file_is_no_change(train, at_step, data):
    at_step(3, crash)
    run = train(status=1, save_every=1, micro_tokens=50)
    train(output=run, resume=True, lr=0.5, seed=3, dtype="bf16", status=2)
    assert all(text in train.last.err for text in ("--lr 0.01 -> 0.5", "--seed", "--dtype"))
    moved = data.rename("moved.jsonl")
    tiny.write_rows(data, tiny.some_rows(24, seed=1))
    train(output=run, resume=True, status=2)
    assert "training data changed" in train.last.err
    train(output=run, resume=True, data=moved, dtype="auto", micro_tokens="auto")
    assert "fp32 (as before" in train.last.err and "50 (as before" in train.last.err


def test_weights_with_no_usable_checkpoint_are_not_overwritten(train):
    os.truncate((run := train()) / CHECKPOINT, 999)
    train(output=run, resume=True, status=2)
    assert "truncated" in train.last.err
    (run / CHECKPOINT).unlink()
    train(output=run, resume=True, status=2)
    assert "no checkpoint to resume" in train.last.err and (run / WEIGHTS).exists()


def test_changed_bytes_anywhere_in_a_checkpoint_are_refused(train, at_step):
    at_step(3, tiny.stop)
    run = train(status=1, eval_fraction=0.2)
    tiny.write_files(run, "config.json")
    whole, rng = (run / CHECKPOINT).read_bytes(), random.Random(0)
    for start in [0, len(whole) - 512, *rng.sample(range(len(whole) - 512), 10)]:
        damaged = whole[:start] + rng.randbytes(512) + whole[start + 512 :]
        (run / CHECKPOINT).write_bytes(damaged)
        before = tiny.contents(run)
        train(output=run, resume=True, eval_fraction=0.2, status=2)
        assert f"{run / CHECKPOINT} is truncated or damaged" in train.last.err
        assert tiny.contents(run) == before
    assert f"saved in {run} or in its best/, with --adapter" in train.last.err
    assert tiny.losses(train(adapter=run / "best"))  # and both of its remedies work
    assert len(tiny.losses(train(output=run, overwrite=True))) == 4


def test_a_checkpoint_of_a_later_format_is_refused(train):
    path = train() / CHECKPOINT
    torch.save(torch.load(path) | {"format_version": 4}, path)
    train(output=path.parents[1], resume=True, status=2)
    assert "Upgrade minilora" in train.last.err


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, at_step):
    whole, limits = train(**USUAL), resource.getrlimit(resource.RLIMIT_FSIZE)
    at_step(8, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1])))
    try:
        broken = train(status=1, save_every=4, **USUAL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "state.pt: [Errno 27] File too large" in train.last.err
    assert os.listdir(broken / "checkpoint") == ["state.pt"]
    assert torch.load(broken / CHECKPOINT, weights_only=True)["history"][-1]["step"] == 4
    assert_same_run(whole, train(output=broken, resume=True, **USUAL))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fp32", "fp16", "8bit"])
def test_twenty_kills_change_nothing(train, tmp_path, case):
    whole, broken = train(**USUAL | CASES[case] | {"steps": 300}), tmp_path / "broken"
    command = [sys.executable, "-m", "minilora", "train", whole / "run.toml", "--output", broken]
    command += ["--resume", "--save-every", "2"]
    rng, partial, inside = random.Random(0), broken / "checkpoint/.state.pt.partial", 0
    for kill in range(20):
        process = subprocess.Popen(command, env=tiny.environment(), stderr=subprocess.PIPE)
        assert any(line.startswith(b"step ") for line in process.stderr)
        time.sleep(rng.uniform(0, 0.15))
        while kill % 2 and not partial.exists() and process.poll() is None:
            pass
        process.kill()
        assert process.wait() == -signal.SIGKILL
        inside += partial.exists()
    subprocess.run(command, env=tiny.environment(), check=True, capture_output=True)
    assert inside >= 3
    assert_same_run(whole, broken)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_a_state_that_was_paged_on_a_card_resumes_on_a_cpu(train, at_step):
    flags = {"optimizer": "paged-adamw8bit", "rank": 96, "eval_fraction": 0.2}
    at_step(2, tiny.stop)
    run = train(status=1, **flags)
    saved = torch.load(run / "checkpoint/state.pt")
    for tensor in torch.utils._pytree.tree_leaves(saved["optimizer"]["state"]):
        if isinstance(tensor, torch.Tensor):  # On a card, bitsandbytes marks them so.
            tensor.is_paged, tensor.page_deviceid = True, 0
    torch.save(saved, run / "checkpoint/state.pt")
    tiny.assert_same_run(train(**flags), train(output=run, resume=True, **flags))
