"""Running the checks, and the page that tells how they went."""

import gc
import platform
import shutil
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from minilora.core.device import Device, activation_bits
from minilora.system.memory import GIB, empty_cache
from minilora.system.terminal import printable
from scripts.checks.common import Bench, Check, Failed, Skipped
from scripts.checks.speed import job_for
from scripts.quickstart import ask_driver

ROOT = Path(__file__).parents[2]
PACKAGES = ("bitsandbytes", "tokenizers", "safetensors", "transformers", "peft")


class Result(NamedTuple):
    name: str
    status: str  # passed, FAILED or skipped
    detail: str
    seconds: float = 0


def run_checks(checks: list[Check], bench: Bench, minutes: float) -> Iterator[Result]:
    deadline = time.monotonic() + 60 * minutes
    for check in checks:
        began = time.monotonic()
        if began > deadline:
            yield Result(check.name, "skipped", "out of time; raise --minutes, or use --only")
            continue
        status, detail = outcome(check, bench)
        yield Result(check.name, status, detail, time.monotonic() - began)


def outcome(check: Check, bench: Bench) -> tuple[str, str]:
    try:
        gc.collect()  # Another process may need the memory that the last check held.
        empty_cache(bench.device.kind)
        return "passed", check.run(bench)
    except Skipped as reason:
        return "skipped", str(reason)
    except Failed as problem:
        return "FAILED", str(problem)
    except Exception as error:  # A crash is a finding too, and the other checks still have theirs.
        frames = traceback.extract_tb(error.__traceback__)[-4:]
        where = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return "FAILED", f"{type(error).__name__} at {where}: {str(error)[:600]}"


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def commit() -> str:
    if not shutil.which("git") or not (ROOT / ".git").exists():
        return "no git checkout"
    asked = ["git", "describe", "--always", "--dirty"]
    return subprocess.run(asked, cwd=ROOT, capture_output=True, text=True).stdout.strip()


def device_name(device: Device) -> str:
    if device.kind == "mps":
        return "Apple GPU"
    if device.kind == "cpu":
        features = [torch.backends.cpu.get_cpu_capability()]
        features += ["bf16"] * device.native_bf16
        features += ["VNNI"] * (activation_bits(torch.device("cpu")) == 8)
        return f"CPU ({', '.join(features)}), {torch.get_num_threads()} threads"
    major, minor = device.capability
    nvidia = ask_driver()
    driver = f", driver {nvidia.driver}" if nvidia else ""
    name = torch.cuda.get_device_name(device.name)
    return f"{name} (capability {major}.{minor}{driver}), one of {torch.cuda.device_count()}"


def heading(device: Device) -> list[str]:
    job = job_for(device)
    packages = ", ".join(f"{name} {version_of(name)}" for name in PACKAGES)
    return [
        "# minilora's device check",
        "",
        f"- Device: {device_name(device)}, {device.memory / GIB:.1f} GiB free",
        f"- System: {platform.platform()}, Python {sys.version.split()[0]}",
        f"- Versions: minilora {commit()}, torch {torch.__version__}, {packages}",
        f"- `plan` and `speed`: random weights of the {job.shape} shape, steps of "
        f"{job.batch_size} x {job.length} tokens, and for PEFT passes of "
        f"{job.peft_rows} x {job.length}",
        "- Figures such as 1.2e-03 are relative errors",
    ]


def cell(text: str) -> str:
    """An error's own words must not end a table's row, or read as markup."""
    one_line = printable(" ".join(text.split()))
    one_line = one_line.encode("ascii", "backslashreplace").decode()  # Any console can print it.
    return "".join(f"\\{sign}" if sign in "\\|<[*`" else sign for sign in one_line)


def tally(results: list[Result]) -> str:
    counts = Counter(result.status for result in results)
    seconds = sum(result.seconds for result in results)
    said = f"{counts['passed']} passed, {counts['FAILED']} failed and {counts['skipped']} skipped"
    return f"{said}, in {seconds:.0f} s."


def page(head: list[str], results: list[Result]) -> str:
    lines = [
        *head,
        "",
        f"**{tally(results)}**",
        "",
        "| Check | Result | Measured |",
        "|---|---|---|",
    ]
    # Failures come first, and then the checks of one kind stand together.
    for result in sorted(results, key=lambda r: (r.status != "FAILED", r.name.partition(":")[0])):
        lines.append(f"| {result.name} | {result.status} | {cell(result.detail)} |")
    return "\n".join(lines) + "\n"
