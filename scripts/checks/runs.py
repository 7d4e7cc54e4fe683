"""Whole commands on the device: a run and all that follows it, full memory, and several cards."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import minilora
from minilora.core.batch import Batch
from minilora.system.memory import GIB
from minilora.training import loop
from minilora.training.loop import TrainState
from scripts.checks.common import (
    Bench,
    Json,
    Setting,
    Skipped,
    command,
    curve,
    largest_gap,
    require,
)
from scripts.random_model import write_rows

STEPS = 6
STOP_AT = 3
# A GPU adds in no fixed order, so even the same run twice differs by some rounding.
TOLERANCES = {"fp32": 2e-3, "fp16": 0.01, "bf16": 0.02}
CAP_GIB = 2


def training_flags(bench: Bench, setting: Setting) -> list[object]:
    model = bench.model("135m", num_hidden_layers=2, vocab_size=4096)
    data = bench.once("rows", lambda: write_rows(bench.new_path("rows.jsonl"), "chats", 28, 96))
    flags: list[object] = ["--model", model, "--data", data, "--eval-fraction", 0.15]
    flags += ["--steps", STEPS, "--batch-size", 4, "--lr", 3e-3, "--rank", 8]
    return [*flags, *setting.flags(bench.device), *setting.more]


def train(bench: Bench, setting: Setting, *flags: object, **options: Any) -> tuple[Path, str]:
    """The run's folder, and what it noted."""
    run = bench.new_path("run")
    _, notes = command("train", *training_flags(bench, setting), *flags, "--output", run, **options)
    return run, notes


def unbroken_run(bench: Bench, setting: Setting) -> Path:
    return bench.once(("run", setting), lambda: train(bench, setting)[0])


def after_each_step(act: Callable[[TrainState], None]) -> Any:
    train_step = loop.train_step

    def step_and_act(state: TrainState, *rest: Any) -> Json:
        record = train_step(state, *rest)
        act(state)
        return record

    return mock.patch.object(loop, "train_step", step_and_act)


def check_run(bench: Bench, setting: Setting) -> str:
    tolerance = TOLERANCES[setting.dtype]
    whole = unbroken_run(bench, setting)
    before, after = curve(whole, "eval_loss")
    require(after < before - 0.05, f"the held-out loss went from {before:.3f} to {after:.3f}")

    run = stopped_and_resumed(bench, setting)
    gaps = {"resume": largest_gap(curve(run), curve(whole))}
    flags = setting.flags(bench.device)
    gaps["evaluate"] = largest_gap([evaluate("--adapter", run, *flags)], [after])

    asking = ["--prompt", "abc", "--max-new-tokens", 8, "--json"]
    answer, _ = command("generate", "--adapter", run, *flags, *asking)
    require("response" in json.loads(answer), f"generate printed {answer!r}")

    merged = bench.new_path("merged")
    device = ["--device", bench.device.name, "--dtype", "fp32"]
    command("merge", "--adapter", run, *device, "--output", merged)
    rows = ["--data", bench.kept["rows"], "--max-rows", 4]
    adapted = evaluate("--adapter", run, *flags, *rows)
    gaps["merge"] = largest_gap([evaluate("--model", merged, *device, *rows)], [adapted])

    if setting.quant == "w8a8":  # A merged model no longer rounds its activations.
        tolerance = TOLERANCES["bf16"]
    measured = ", ".join(f"{what} {gap:.1e}" for what, gap in gaps.items())
    require(max(gaps.values()) <= tolerance, f"off by more than {tolerance:g}: {measured}")
    return f"held-out loss {before:.2f} to {after:.2f}; {measured}"


def stopped_and_resumed(bench: Bench, setting: Setting) -> Path:
    def stop(state: TrainState) -> None:
        if state.step == STOP_AT:
            signal.raise_signal(signal.SIGTERM)

    paged = []

    def look_for_paging(state: TrainState) -> None:
        for of_one in state.optimizer.state.values():
            paged.append(getattr(of_one.get("state1"), "is_paged", False))

    with after_each_step(stop):
        run, _ = train(bench, setting, status=1)
    require(len(curve(run)) == STOP_AT, f"a stop at step {STOP_AT} came at {len(curve(run))}")
    with after_each_step(look_for_paging):
        command("train", "--output", run, "--resume")
    if "paged-adamw8bit" in setting.more and bench.device.kind == "cuda":
        require(any(paged), "after the resume, the optimiser's state is no longer paged")
    return run


def evaluate(*flags: object) -> float:
    printed, _ = command("evaluate", *flags, "--json")
    loss = json.loads(printed)["loss"]
    require(loss is not None, "evaluate's loss is not finite")
    return loss


class Greedy(minilora.Objective):
    """In a training pass of several rows, it asks the real allocator for more than it may have."""

    def __init__(self, size: int) -> None:
        self.size = size

    def loss(self, model: Any, batch: Batch) -> Tensor:
        loss = minilora.token_losses(model, batch).sum()
        if model.training and len(batch.counts) > 1:
            torch.empty(self.size, dtype=torch.uint8, device=model.device)
        return loss


def check_recovery(bench: Bench, setting: Setting) -> str:
    """On a GPU the card itself may have that much, and then it is the run's cap that refuses."""
    on_cpu = bench.device.kind == "cpu"
    limit = [] if on_cpu else ["--max-memory", CAP_GIB]
    objective = Greedy(2**50 if on_cpu else (CAP_GIB + 1) * GIB)
    run, notes = train(bench, setting, *limit, objective=objective)
    retries = notes.count("Out of memory, so")
    require(retries > 0, "an allocation past the run's limit was not refused")
    gap = largest_gap(curve(run), curve(unbroken_run(bench, setting)))
    require(gap <= TOLERANCES[setting.dtype], f"the losses are off by {gap:.1e} after a retry")
    return f"{retries} retries; losses {gap:.1e}"


def check_two_cards(bench: Bench, setting: Setting) -> str:
    if bench.device.kind != "cuda" or torch.cuda.device_count() < 2:
        raise Skipped("it needs two CUDA cards")
    return check_two_processes(bench, setting)


def check_two_processes(bench: Bench, setting: Setting) -> str:
    if "--shard" in setting.more and torch.__version__ < "2.12":
        raise Skipped("--shard needs torch 2.12")
    if sys.platform == "win32":
        raise Skipped("torch has no NCCL on Windows")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = f"--master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port {port}"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        2,
        *place.split(),
    ]
    run = bench.new_path("run")
    flags = [*training_flags(bench, setting), "--device", bench.device.kind, "--output", run]
    words = [*torchrun, Path(__file__).parents[1] / "train.py", *flags]
    environment = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"} | os.environ
    options: Json = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": environment}
    with subprocess.Popen(list(map(str, words)), text=True, **options) as agent:
        try:
            printed, _ = agent.communicate(timeout=90)
        finally:
            agent.terminate()  # Unlike a kill, this lets torchrun end its own processes.
    require(agent.returncode == 0, f"torchrun failed: {printed[-1500:]}")
    gap = largest_gap(curve(run), curve(unbroken_run(bench, setting._replace(more=()))))
    require(gap <= TOLERANCES[setting.dtype], f"the losses are off by {gap:.1e} from one process's")
    return f"losses {gap:.1e} from one process's"
