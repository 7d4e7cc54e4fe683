"""Race minilora against TRL and a tuned PEFT loop on this machine. Needs `pip install trl`.

Each side runs in a process of its own, in turn, on the same tokens and from the same adapter.
Flags that are not listed here go to minilora, and the peers follow --dtype, --quant and --device.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

Json = dict[str, Any]
WORKER = Path(__file__).with_name("benchmark_sides.py")
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run(side: str, job: Json, folder: Path) -> Json:
    """One side's result, with its wall time, its peak memory and its time to a first step."""
    (folder / "job.json").write_text(json.dumps(job))
    metrics, log = folder / "run/metrics.jsonl", folder / "log.txt"
    metrics.unlink(missing_ok=True)
    environment = os.environ | (KEEP_FREED_MEMORY if side.startswith("peft") else {})
    began, first = time.perf_counter(), None
    with open(log, "w") as file:
        command = [sys.executable, WORKER, side, folder]
        child = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
        if first is None and metrics.exists() and metrics.stat().st_size:
            first = time.perf_counter() - began
        time.sleep(0.05)
    child.returncode = os.waitstatus_to_exitcode(ended[1])
    if child.returncode:
        sys.exit(f"{side} failed:\n{log.read_text()[-3000:]}")
    result = json.loads((folder / "result.json").read_text())
    peak = result.get("gpu_bytes") or ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result |= {"wall": time.perf_counter() - began, "first": first, "gib": peak / 2**30}
    if metrics.exists():
        result["steps"] = [json.loads(line) for line in metrics.read_text().splitlines()]
    return result


def spread(values: list[float], digits: int = 0) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def race_training(job: Json, folder: Path, rounds: int) -> None:
    job |= run("prepare", job, folder)
    job |= {"rows": job["rows"] or run("peft_search", job, folder)["rows"]}
    tokens = sum(len(ids) for batch in job["batches"][1:] for ids, _ in batch)  # after the first
    results: dict[str, list[Json]] = {"minilora": [], "trl": [], "peft": []}
    for _ in range(rounds):
        for side, found in results.items():
            found.append(run(side, job, folder))
            found[-1]["seconds"] = sum(step["seconds"] for step in found[-1]["steps"][1:])
    print(f"{job['device']}, {job['dtype']}, quant {job['quant']}; PEFT in passes of {job['rows']}")
    print("| Side | Tokens/s | minilora is | Peak GiB | First step, s | Largest loss gap |")
    print("|---|---|---|---|---|---|")
    ours, worst = results["minilora"], 0.0
    for side, found in results.items():
        ratios = [theirs["seconds"] / we["seconds"] for theirs, we in zip(found, ours, strict=True)]
        pairs = zip(found[0]["steps"], ours[0]["steps"], strict=True)
        worst = max(worst, gap := max(abs(a["loss"] / b["loss"] - 1) for a, b in pairs))
        cells = [spread([tokens / r["seconds"] for r in found]), spread(ratios, 2)]
        cells += [spread([r["gib"] for r in found], 2), spread([r["first"] for r in found], 1)]
        print(f"| {side} | {' | '.join(cells)} | {gap:.2%} |")
    shares = [100 * job["flops"] / r["seconds"] / job["matmul_rate"] for r in ours]
    print(f"minilora runs at {spread(shares)}% of {job['matmul_rate'] / 1e9:.0f} GFLOP/s.")
    if worst > 0.03:
        sys.exit("The losses differ by more than 3%, so the sides are not doing the same work.")


def race_generation(job: Json, folder: Path, rounds: int) -> None:
    job |= run("prepare", job, folder)
    pairs = [
        [run(f"{side}_generate", job, folder) for side in ("minilora", "peft")]
        for _ in range(rounds)
    ]
    ours, theirs = pairs[0]
    same = sum(a == b for a, b in zip(ours["texts"], theirs["texts"], strict=True))
    print(f"{job['device']}, {job['dtype']}: {same} of {len(ours['texts'])} answers are the same.")
    for name, side in (("minilora", 0), ("transformers + PEFT", 1)):
        print(f"{name}: {spread([pair[side]['seconds'] for pair in pairs], 1)} s")
    print(
        f"minilora is {spread([b['seconds'] / a['seconds'] for a, b in pairs], 2)} times as fast."
    )


def time_data(job: Json, folder: Path, rounds: int) -> None:
    """Short made-up rows. The smallest file gives the interpreter's own time and memory."""
    rng, words = random.Random(0), __doc__.split()
    for count in (50, 50_000, 500_000):
        with open(path := folder / "rows.jsonl", "w") as file:
            for _ in range(count):
                row = {key: " ".join(rng.choices(words, k=12)) for key in ("prompt", "completion")}
                file.write(json.dumps(row) + "\n")
        flags = {"flags": [*job["flags"], "--data", str(path)]}
        found = [run("preview", job | flags, folder) for _ in range(rounds)]
        seconds, gib = ([result[key] for result in found] for key in ("wall", "gib"))
        print(f"{count:,} rows: {spread(seconds, 1)} s, {spread(gib, 2)} GiB")


def main() -> None:
    races = {"training": race_training, "generation": race_generation, "data": time_data}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--what", choices=races, default="training")
    parser.add_argument("--model", default="smollm2-135m-instruct")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peft-rows", type=int, help="rows in a PEFT pass (the fastest is found)")
    options, rest = parser.parse_known_args()
    flags = ["--model", options.model, "--batch-size", str(options.batch_size), *rest]
    job = {"flags": flags, "count": options.steps + 1, "rows": options.peft_rows}
    with tempfile.TemporaryDirectory() as folder:
        races[options.what](job, Path(folder), options.rounds)


if __name__ == "__main__":
    main()
