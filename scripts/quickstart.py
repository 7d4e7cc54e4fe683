"""Set up .venv if need be, and train. It takes the flags of train.py, and needs only Python."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
TESTED_TORCH = "torch==2.13.0"
INDEX = "https://download.pytorch.org/whl/"
# The first drivers that run CUDA 13 and CUDA 12.
CUDA_13_DRIVER = 580
CUDA_12_DRIVER = {"linux": 525, "win32": 528}


# The quoted types let Python 3.9 get as far as the message that it is too old.
class Nvidia(NamedTuple):
    """What the driver reports. One that does not answer has version 0 and no cards."""

    driver: int
    capabilities: list[tuple[int, int]]


class Build(NamedTuple):
    variant: "str | None"  # None for the one that pip installs by default
    reason: str

    @property
    def pip_arguments(self) -> list[str]:
        return [TESTED_TORCH, *(["--index-url", INDEX + self.variant] if self.variant else [])]


def ask_driver() -> "Nvidia | None":
    """It is None on a machine without NVIDIA's driver."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    query = [program, "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        answer = b""
    cards = re.findall(rb"^(\d+)[\d.]*, (\d+)\.(\d+)", answer, re.MULTILINE)
    driver = int(cards[0][0]) if cards else 0
    return Nvidia(driver, [(int(major), int(minor)) for _, major, minor in cards])


def choose_build(system: str, nvidia: "Nvidia | None") -> Build:
    """`system` is sys.platform. CUDA 13 serves capability 7.5 and up, and 12.6 serves 5 to 9."""
    if nvidia is None:
        return Build(None, "there is no NVIDIA driver")
    if not nvidia.capabilities or nvidia.driver < CUDA_12_DRIVER.get(system, 0):
        reason = "the NVIDIA driver is too old or sees no card; update it, and check nvidia-smi"
        return Build(None, reason)
    oldest = min(nvidia.capabilities)
    newest = max(nvidia.capabilities)
    if newest < (5, 0):
        return Build(None, "no build of torch has kernels for so old a card")

    needs_cuda_13 = newest >= (10, 0)
    if needs_cuda_13 and nvidia.driver < CUDA_13_DRIVER:
        reason = f"this card needs NVIDIA driver {CUDA_13_DRIVER} or newer; update it"
        return Build(None, reason)
    if oldest < (7, 5) and not needs_cuda_13:
        return Build("cu126", "the default build has no kernels for cards before the RTX 20-series")
    if nvidia.driver < CUDA_13_DRIVER:
        return Build("cu126", f"the default build needs NVIDIA driver {CUDA_13_DRIVER} or newer")
    if system == "win32":
        return Build("cu130", "the default build for Windows has no CUDA")
    return Build(None, "the default build has kernels for this card")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def pip_install(python: str, *arguments: str, quiet: bool = False) -> bool:
    """Its progress goes to standard error, since standard output is for results."""
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    shown = subprocess.DEVNULL if quiet else sys.__stderr__
    return subprocess.run(command, stdout=shown, stderr=shown).returncode == 0


def has(python: str, packages: list[str]) -> bool:
    return pip_install(python, "--dry-run", "--no-index", "--isolated", *packages, quiet=True)


def install_torch(python: str) -> None:
    """One that is there stays. If it does not suit the card, `train` prints the cure."""
    if subprocess.run([python, "-m", "pip", "show", "torch"], capture_output=True).returncode == 0:
        say("[2/3] Keeping the torch that .venv has.")
        return
    build = choose_build(sys.platform, ask_driver())
    which = f"the {build.variant} build" if build.variant else "the default build"
    say(f"[2/3] Installing {which} of {TESTED_TORCH} ({build.reason}). It can be several GB.")
    if pip_install(python, *build.pip_arguments):
        return
    if build.variant:  # The next step would put in a build that cannot use the card.
        sys.exit("pip could not install the torch for your card; its message is above.")
    say(f"pip could not install {TESTED_TORCH}, so the next step takes the newest that it can.")


def environment(*extras: str) -> str:
    """A Python that has the dependencies: the active environment's if it does, else .venv's."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"minilora needs Python 3.11 or newer, and this is {sys.version.split()[0]}.")
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    packages = project["dependencies"]
    packages += [name for extra in extras for name in project["optional-dependencies"][extra]]
    active = sys.prefix != sys.base_prefix or "CONDA_PREFIX" in os.environ
    if active and has(sys.executable, packages):
        return sys.executable
    python = str(ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    exists = Path(python).exists()
    if exists and has(python, [*packages, "minilora"]):
        return python

    say("[1/3] Setting up .venv. This happens once, and takes a few minutes.")
    works = exists and has(python, ["pip"])
    if not works and subprocess.call([sys.executable, "-m", "venv", str(ROOT / ".venv")]):
        sys.exit("Could not make .venv. On Debian and Ubuntu, install python3-venv first.")
    pip_install(python, "pip>=25.1")  # An older one shows nothing for the minutes that it unpacks.
    install_torch(python)
    say("[3/3] Installing minilora and the other packages.")
    if not pip_install(python, *packages, "--editable", str(ROOT)):
        sys.exit(
            "pip failed; its message is above. Fix that, and run this again. With no network, use "
            "a Python that has the packages: `python scripts/train.py`, or `python -m pytest`."
        )
    return python


def hand_over(python: str, *arguments: str) -> None:
    if os.name == "nt":  # where exec does not wait
        child = subprocess.Popen([python, *arguments])
        # Ctrl-C reaches both processes, and the child must have time to save its run.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(child.wait())
    os.execv(python, [python, *arguments])


if __name__ == "__main__":
    script = Path(sys.argv[0]).with_name("train.py")
    hand_over(environment(), str(script), *(sys.argv[1:] or ["--model", "smollm2-135m"]))
