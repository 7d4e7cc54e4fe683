"""Race minilora against TRL, a tuned PEFT loop and other checkouts of itself, on this machine.

Each side runs in a process of its own, in turn, on the same tokens and from the same adapter.
Flags that are not listed here go to minilora, and the peers follow --dtype, --quant and --device.
With --objective dpo or grpo, the peer is TRL's DPOTrainer or GRPOTrainer. The peers have no w8a8,
and then run dense.
With --shape it needs no network: the model has random weights, and the rows are made up.
"""

import argparse
import importlib.util
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

Json = dict[str, Any]
WORKER = Path(__file__).with_name("benchmark_sides.py")
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
ROOT = Path(__file__).resolve().parents[1]
PEERS = ("trl", "peft")
# cuDNN's attention makes a plan for each new shape, which would slow the peers down unfairly.
FOR_PEERS = {"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}
LARGEST_LOSS_GAP = 0.03


class SideFailed(Exception):
    """Its message ends with the side's own output."""


class Side(NamedTuple):
    worker: str  # a function of benchmark_sides.py
    checkout: Path = ROOT
    flags: tuple[str, ...] = ()  # added to the job's own


def installed_peers() -> list[str]:
    return [peer for peer in PEERS if importlib.util.find_spec(peer)]


def run(side: str, job: Json, folder: Path, checkout: Path = ROOT) -> Json:
    """One side's result, with its wall time, its peak memory and its time to a first step."""
    (folder / "job.json").write_text(json.dumps(job))
    metrics = folder / "run/metrics.jsonl"
    log = folder / "log.txt"
    shutil.rmtree(folder / "run", ignore_errors=True)
    environment = os.environ | (KEEP_FREED_MEMORY if side.startswith("peft") else {})
    environment |= FOR_PEERS if side.startswith(PEERS) else {}
    environment["PYTHONIOENCODING"] = "utf-8"
    began = time.perf_counter()
    first = None
    with open(log, "w") as file:
        command = [sys.executable, str(WORKER), side, str(folder), str(checkout)]
        child = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    while child.poll() is None:
        if first is None and metrics.exists() and metrics.stat().st_size:
            first = time.perf_counter() - began
        time.sleep(0.05)
    if child.returncode:
        raise SideFailed(f"{side} failed:\n{log.read_text('utf-8')[-3000:]}")
    result = json.loads((folder / "result.json").read_text())
    wall = time.perf_counter() - began
    result |= {"wall": wall, "first": first or wall}
    if metrics.exists():
        result["steps"] = [json.loads(line) for line in metrics.read_text().splitlines()]
    return result


def spread(values: list[float], digits: int = 0) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def race(sides: dict[str, Side], job: Json, folder: Path, rounds: int) -> Json:
    """Each side's result in each round. The order turns round, so that drift favours none."""
    results: Json = {name: [] for name in sides}
    order = list(sides)
    for _ in range(rounds):
        for name in order:
            side = sides[name]
            own_job = job | {"flags": [*job["flags"], *side.flags]}
            results[name].append(run(side.worker, own_job, folder, side.checkout))
        order.reverse()
    return results


def checkouts(worker: str, job: Json) -> dict[str, Side]:
    paths = job["checkouts"]
    others = {f"minilora in {path}": Side(worker, Path(path).resolve()) for path in paths}
    return {"minilora": Side(worker)} | others


def variants(worker: str, job: Json) -> dict[str, Side]:
    sides = {}
    for flags in job["variants"]:
        sides[f"minilora {flags}"] = Side(worker, flags=tuple(shlex.split(flags)))
    return sides


def race_training(job: Json, folder: Path, rounds: int) -> None:
    job |= run("prepare", job, folder)
    if "peft" in job["peers"] and not job["rows"]:
        job["rows"] = run("peft_search", job, folder)["rows"]
    timed = [example for batch in job["batches"][1:] for example in batch]
    work, unit, check = sum(len(ids) for ids, _ in timed), "Tokens/s", "Loss gap"
    if job["samples"]:  # Each side draws its own, so their lengths show that the work is alike.
        work, unit, check = len(timed) * job["samples"], "Samples/s", "Answer tokens"
    sides = checkouts("minilora", job) | variants("minilora", job)
    sides |= {peer: Side(peer) for peer in job["peers"]}
    results = race(sides, job, folder, rounds)
    for found in results.values():
        for result in found:
            result["seconds"] = sum(step["seconds"] for step in result["steps"][1:])
            result["all steps"] = sum(step["seconds"] for step in result["steps"])
    print(f"{job['device_name']}, {job['dtype']}, quant {job['quant']}")
    if "peft" in job["peers"]:
        print(f"PEFT takes passes of {job['rows']} rows.")
    columns = ["Side", unit, "minilora is", "With step 1", "Peak GiB", "First step, s"]
    columns += ["Outside, s", check]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    ours = results["minilora"]
    worst = 0.0
    for side, found in results.items():
        cells = [spread([work / r["seconds"] for r in found], 2 if job["samples"] else 0)]
        for key in ("seconds", "all steps"):
            cells.append(spread([a[key] / b[key] for a, b in zip(found, ours, strict=True)], 2))
        cells += [spread([r["gib"] for r in found], 2), spread([r["first"] for r in found], 1)]
        cells.append(spread([r["wall"] - r["all steps"] for r in found], 1))
        if job["samples"]:
            cells.append(f"{fmean(step['answer_tokens'] for step in found[0]['steps'][1:]):.1f}")
        else:
            pairs = zip(found[0]["steps"], ours[0]["steps"], strict=True)
            gap = max(abs(a["loss"] / b["loss"] - 1) for a, b in pairs)
            cells.append(f"{gap:.2%}")
            if not sides[side].flags:  # A variant may be meant to differ, as NF4 does.
                worst = max(worst, gap)
        print(f"| {side} | {' | '.join(cells)} |")
    if job["flops"]:
        shares = [100 * job["flops"] / r["seconds"] / job["matmul_rate"] for r in ours]
        print(f"minilora runs at {spread(shares)}% of {job['matmul_rate'] / 1e9:.0f} GFLOP/s.")
    if worst > LARGEST_LOSS_GAP:
        sys.exit("The losses differ by more than 3%, so the sides are not doing the same work.")


def race_generation(job: Json, folder: Path, rounds: int) -> None:
    job |= run("prepare", job, folder)
    sides = {"minilora": Side("minilora_generate")} | variants("minilora_generate", job)
    if "peft" in job["peers"]:
        sides["PEFT"] = Side("peft_generate")
    if len(sides) > 1 or not job["checkouts"]:
        compare_answers(race(sides, job, folder, rounds))
    if job["checkouts"]:
        print("The whole `generate` command, loading included:")
        compare_answers(race(checkouts("generate_command", job), job, folder, rounds))


def compare_answers(results: Json) -> None:
    ours = results["minilora"]
    for name, found in results.items():
        same = sum(a == b for a, b in zip(ours[0]["texts"], found[0]["texts"], strict=True))
        ratios = [theirs["seconds"] / we["seconds"] for theirs, we in zip(found, ours, strict=True)]
        seconds = spread([result["seconds"] for result in found], 1)
        gib = spread([result["gib"] for result in found], 2)
        print(
            f"{name}: {seconds} s, {gib} GiB; minilora is {spread(ratios, 2)} times as fast, "
            f"and {same} of {len(ours[0]['texts'])} answers are the same."
        )


def time_data(job: Json, folder: Path, rounds: int) -> None:
    """Short made-up rows. The smallest file gives the interpreter's own time and memory."""
    rng = random.Random(0)
    words = __doc__.split()
    path = folder / "rows.jsonl"
    job["flags"] += ["--data", str(path)]
    for count in (50, 50_000, 500_000):
        with open(path, "w") as file:
            for _ in range(count):
                row = {key: " ".join(rng.choices(words, k=12)) for key in ("prompt", "completion")}
                file.write(json.dumps(row) + "\n")
        for name, found in race(checkouts("preview", job), job, folder, rounds).items():
            seconds = spread([result["wall"] for result in found], 1)
            gib = spread([result["gib"] for result in found], 2)
            print(f"{name}, {count:,} rows: {seconds} s, {gib} GiB")


def choose_peers(asked: list[str] | None, objective: str) -> list[str]:
    suited = [peer for peer in PEERS if objective == "sft" or peer == "trl"]
    peers = [peer for peer in suited if asked is None or peer in asked]
    for peer in peers:
        if peer not in installed_peers():
            if asked:
                raise argparse.ArgumentError(None, f"{peer} is not installed. pip install {peer}")
            print(f"{peer} is not installed, so it is left out.", file=sys.stderr)
    return [peer for peer in peers if peer in installed_peers()]


def made_up(options: argparse.Namespace, has_data: bool, folder: Path) -> list[str]:
    """The flags for a random model, and for rows to go with it."""
    from scripts import random_model

    if options.shape not in random_model.SHAPES:
        raise argparse.ArgumentError(None, f"--shape takes {', '.join(random_model.SHAPES)}")
    print(f"Writing random weights of the {options.shape} shape.", file=sys.stderr)
    flags = ["--model", str(random_model.write_model(folder / "model", options.shape))]
    if has_data or options.objective == "dpo":
        return flags
    count = options.batch_size * (options.steps + 1)
    rows = random_model.write_rows(folder / "made-up.jsonl", options.made_up, count, 1024)
    return [*flags, "--data", str(rows)]


def main() -> None:
    races = {"training": race_training, "generation": race_generation, "data": time_data}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--what", choices=races, default="training")
    parser.add_argument("--objective", choices=("sft", "dpo", "grpo"), default="sft")
    models = parser.add_mutually_exclusive_group()
    models.add_argument("--model", default="smollm2-135m-instruct")
    models.add_argument("--shape", type=str.lower, help="random weights, such as 135m, 1b or 7b")
    parser.add_argument(
        "--made-up", choices=("text", "chats"), default="text", help="with --shape and no --data"
    )
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is not")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peft-rows", type=int, help="rows in a PEFT pass (the fastest is found)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="(those that are installed)")
    parser.add_argument(
        "--checkout", action="append", default=[], help="another minilora's folder, as a side"
    )
    parser.add_argument(
        "--variant", action="append", default=[], help='minilora with more flags: "--quant int8"'
    )
    options, rest = parser.parse_known_args()
    for checkout in options.checkout:
        if not Path(checkout, "minilora/cli.py").is_file():
            parser.error(f"{checkout} has no minilora/cli.py. Make one with `git worktree add`.")
    if min(options.steps, options.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1.")
    flags = ["--batch-size", str(options.batch_size), *rest]
    if options.objective != "sft":
        flags += ["--objective", options.objective]
    if options.objective == "grpo" and options.what != "training":
        parser.error("--objective grpo races only --what training.")
    job = {"count": options.steps + 1, "rows": options.peft_rows, "variants": options.variant}
    job |= {"checkouts": options.checkout, "objective": options.objective}
    with tempfile.TemporaryDirectory() as folder:
        try:
            job["peers"] = choose_peers(options.peers, options.objective)
            model = ["--model", options.model]
            if options.shape:
                has_data = any(word.startswith("--data") for word in rest)
                model = made_up(options, has_data, Path(folder))
            races[options.what](job | {"flags": [*model, *flags]}, Path(folder), options.rounds)
        except argparse.ArgumentError as error:
            parser.error(str(error))
        except ModuleNotFoundError as error:
            parser.error(f"{error.name} is not installed. Use .venv's Python, or pip install it.")
        except SideFailed as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))
    main()
