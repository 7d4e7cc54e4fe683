"""Signals, closed pipes and lost terminals. None of them loses a step."""

import os
import signal
import subprocess
import sys
import time

import pytest
import tiny
import torch
from tiny import assert_same_run

import minilora
from minilora.cli import main
from minilora.commands import train as train_command
from minilora.core import peft as adapter
from minilora.files import merged

USUAL = {"steps": 6, "eval_fraction": 0.2, "eval_every": 0}
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
pytestmark = pytest.mark.usefixtures("hangups")


def on_call(monkeypatch, module, name, which, act):
    """Calls `act` at the start of call number `which` of a function."""
    real, calls = getattr(module, name), []

    def function(*arguments, **options):
        calls.append(name)
        if len(calls) == which:
            act()
        return real(*arguments, **options)

    monkeypatch.setattr(module, name, function)


def twice(number):
    return lambda: (signal.raise_signal(number), signal.raise_signal(number))


@pytest.mark.parametrize("number", tiny.first_quick(SIGNALS))
@pytest.mark.parametrize(
    ("module", "name", "which"),
    [(torch, "save", 1), (adapter, "save_file", 3)],
    ids=["checkpoint", "adapter"],
)
def test_signals_during_the_final_save(train, monkeypatch, number, module, name, which):
    whole = train(**USUAL)
    on_call(monkeypatch, module, name, which, twice(number))
    assert_same_run(whole, train(**USUAL))


@pytest.mark.parametrize("number", tiny.first_quick(SIGNALS))
def test_a_signal_during_the_last_evaluation(train, monkeypatch, number):
    whole = train(**USUAL)
    on_call(monkeypatch, train_command, "evaluate_means", 2, lambda: signal.raise_signal(number))
    assert_same_run(whole, train(**USUAL))


def test_a_second_ctrl_c_skips_only_the_last_evaluation(train, monkeypatch):
    whole = train(**USUAL)
    on_call(monkeypatch, train_command, "evaluate_means", 2, twice(signal.SIGINT))
    run = train(status=1, **USUAL)
    weights = "adapter_model.safetensors"
    assert tiny.contents(run)[weights] == tiny.contents(whole)[weights]
    assert_same_run(whole, train(output=run, resume=True, **USUAL))
    assert "Resuming after step 6" in train.last.err


def test_a_kill_during_the_last_evaluation_finds_the_checkpoint_written(train, monkeypatch):
    steps = []

    def look():
        steps.append(torch.load("run/checkpoint/state.pt")["step"])

    on_call(monkeypatch, train_command, "evaluate_means", 2, look)
    train(output="run", **USUAL)
    assert steps == [6]


def test_a_stop_waits_for_no_evaluation_and_the_resumed_run_makes_it(train, at_step):
    flags = USUAL | {"eval_every": 3}
    at_step(3, tiny.stop)
    run = train(status=1, **flags)
    assert len(tiny.losses(run)) == 3 and len(tiny.losses(run, "eval_loss")) == 1
    assert_same_run(train(**flags), train(output=run, resume=True, **flags))


def test_a_signal_during_an_evaluation_costs_no_further_step(train, monkeypatch):
    on_call(monkeypatch, train_command, "evaluate_means", 2, tiny.stop)
    assert len(tiny.losses(train(status=1, **USUAL | {"eval_every": 3}))) == 3


def test_under_nohup_a_hangup_stops_nothing(train, at_step):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    at_step(2, lambda: signal.raise_signal(signal.SIGHUP))
    assert len(tiny.losses(train())) == 4


def test_a_stopped_merge_keeps_the_earlier_one_and_leaves_no_scraps(train, cli, monkeypatch):
    cli("merge", adapter=train(), output="merged")
    before, names, other = tiny.contents("merged"), os.listdir("merged"), train(seed=1)
    on_call(monkeypatch, merged, "write_json", 1, tiny.stop)
    cli("merge", adapter=other, output="merged", overwrite=True, status=1)
    assert tiny.contents("merged") == before and sorted(os.listdir("merged")) == sorted(names)


def test_ctrl_c_waits_for_a_save_from_python(train, monkeypatch):
    loaded = minilora.load(adapter=(run := train()), dtype="fp32", device="cpu")
    on_call(monkeypatch, adapter, "save_file", 1, lambda: signal.raise_signal(signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        loaded.save("saved")
    signal.signal(signal.SIGINT, earlier)
    assert tiny.contents("saved").items() <= tiny.contents(run).items()
    assert len(tiny.contents("saved")) == 5


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w", buffering=1)


def test_a_run_whose_pipe_is_closed_finishes(train, monkeypatch):
    whole = train(**USUAL)
    monkeypatch.setattr(sys, "stdout", closed_pipe())
    monkeypatch.setattr(sys, "stderr", closed_pipe())
    assert_same_run(whole, train(**USUAL))


@pytest.mark.slow
def test_a_process_whose_pipe_is_closed_exits_with_0(train, tmp_path):
    whole = train(**USUAL)
    command = [sys.executable, "-m", "minilora", "train", whole / "run.toml", "--output", "piped"]
    with closed_pipe() as pipe:
        status = subprocess.call(command, stdout=pipe, stderr=pipe, env=tiny.environment())
    assert status == 0
    assert_same_run(whole, tmp_path / "piped")


@pytest.mark.parametrize("stream", [closed_pipe, lambda: None], ids=["pipe", "absent"])
def test_lost_progress_costs_no_result_and_no_status(cli, model, data, monkeypatch, stream):
    monkeypatch.setattr(sys, "stderr", stream())
    assert len(cli("preview", model=model(), data=data, json=True).json) == 24
    monkeypatch.setattr(sys, "stderr", stream())
    cli("preview", model="nothing", status=2)


def test_a_printed_result_may_lose_its_reader_but_not_its_disk(model, data, monkeypatch):
    preview = ["preview", "--model", str(model()), "--data", str(data)]
    with closed_pipe() as pipe, open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(preview) == 0
        monkeypatch.setattr(sys, "stdout", full)
        assert main(preview) == 1


IN_A_TERMINAL = """
import os, sys
from minilora.cli import main
os.login_tty(os.dup(1))
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
def test_a_run_whose_terminal_goes_away_saves(train, tmp_path):
    terminal, inside = os.openpty()
    arguments = ["train", train() / "run.toml", "--output", "run", "--steps", "100000"]
    command = [sys.executable, "-c", IN_A_TERMINAL, *arguments]
    process = subprocess.Popen(command, stdout=inside, stderr=inside, env=tiny.environment())
    log = tmp_path / "run/metrics.jsonl"
    try:
        while process.poll() is None and not (log.exists() and log.stat().st_size):
            time.sleep(0.01)
        os.close(terminal)
        assert process.wait(timeout=60) == 1
    finally:
        process.kill()
        os.close(inside)
    assert torch.load("run/checkpoint/state.pt")["step"] == len(tiny.losses(log.parent))
    assert (log.parent / "adapter_model.safetensors").exists()
