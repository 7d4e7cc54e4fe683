"""A whole model's speed and memory, beside its plan and a bare PEFT loop.

These are the benchmark's own sides, for one round. Each has a process of its own, and so a peak.
"""

import re
from pathlib import Path
from typing import NamedTuple

from minilora.core.device import Device
from minilora.run.plan import MARGIN
from minilora.system.memory import GIB
from scripts import benchmark
from scripts.checks.common import Bench, Failed, Json, Setting, Skipped, largest_gap, require
from scripts.random_model import write_rows


class Job(NamedTuple):
    shape: str
    batch_size: int
    peft_rows: int
    steps: int  # The first is not timed.
    length: int = 512


def job_for(device: Device) -> Job:
    """The largest that PEFT fits in fp32, and that leaves the whole check under ten minutes."""
    if device.kind == "cuda" and device.memory > 60 * GIB:
        return Job("1b", batch_size=16, peft_rows=8, steps=5)
    if device.kind == "cuda" and device.memory > 11 * GIB:
        return Job("1b", batch_size=2, peft_rows=1, steps=4)
    if device.kind == "cpu":
        return Job("135m", batch_size=1, peft_rows=1, steps=3, length=256)
    return Job("135m", batch_size=4, peft_rows=2, steps=4)


def prepared(bench: Bench) -> tuple[Json, Path]:
    size = job_for(bench.device)
    folder = bench.new_path("race")
    folder.mkdir()
    data = write_rows(folder / "rows.jsonl", "text", size.batch_size * size.steps, size.length)
    flags = ["--model", str(bench.model(size.shape)), "--data", str(data)]
    flags += ["--batch-size", str(size.batch_size), "--device", bench.device.name]
    job = {"flags": flags, "count": size.steps, "rows": size.peft_rows, "objective": "sft"}
    return job | benchmark.run("prepare", job, folder), folder


def side(bench: Bench, name: str, setting: Setting) -> Json:
    def race() -> Json:
        job, folder = bench.once("race", lambda: prepared(bench))
        flags = [*job["flags"], *setting.flags(bench.device), *setting.more]
        job = job | {"flags": flags, "dtype": setting.dtype, "quant": setting.quant}
        result = benchmark.run(name, job, folder)
        tokens = sum(len(ids) for batch in job["batches"][1:] for ids, _ in batch)
        seconds = sum(step["seconds"] for step in result["steps"][1:])
        return result | {"speed": tokens / seconds, "log": (folder / "log.txt").read_text("utf-8")}

    return bench.once((name, setting), race)


def ours(bench: Bench, setting: Setting) -> Json:
    try:
        return side(bench, "minilora", setting)
    except benchmark.SideFailed as failure:
        raise Failed(str(failure)) from None


def check_plan(bench: Bench, setting: Setting) -> str:
    result = ours(bench, setting)
    found = re.search(r"peak memory +([\d.]+) GiB \(planned ([\d.]+)(.*)\)", result["log"])
    if not found:
        raise Skipped("this system does not tell a process's peak memory")
    peak = float(found[1])
    planned = float(found[2])
    measured = f"planned {planned:.2f} GiB, took {peak:.2f}{found[3]}"
    # A plan that is too low ends in running out of memory. One too high only makes a run slower.
    require(peak <= planned * MARGIN, f"the plan is too low: {measured}")
    require(planned <= 1.5 * peak + 1, f"the plan is far too high: {measured}")
    return f"{measured}; {result['speed']:,.0f} tokens/s"


def check_speed(bench: Bench, setting: Setting) -> str:
    """Speed is reported and not judged, since one round is too few. The losses must agree."""
    if "peft" not in benchmark.installed_peers():
        raise Skipped("PEFT is not installed")
    found = ours(bench, setting)
    quant = "none" if setting.quant == "w8a8" else setting.quant
    try:
        theirs = side(bench, "peft", setting._replace(attention="auto", quant=quant))
    except benchmark.SideFailed as failure:
        raise Skipped(f"PEFT failed: {str(failure).strip().splitlines()[-1][:200]}") from None
    losses = [[step["loss"] for step in result["steps"]] for result in (found, theirs)]
    gap = largest_gap(*losses)
    require(gap <= benchmark.LARGEST_LOSS_GAP, f"the losses are {gap:.1%} from PEFT's")
    speeds = f"{found['speed']:,.0f} tokens/s to PEFT's {theirs['speed']:,.0f}"
    text = f"{found['speed'] / theirs['speed']:.2f}x: {speeds}"
    if found["gib"]:
        text += f"; {found['gib']:.2f} GiB to {theirs['gib']:.2f}"
    return text
