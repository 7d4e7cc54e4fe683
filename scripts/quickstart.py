"""Set up .venv if need be, and train. It takes the flags of train.py, and needs only Python."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TESTED_TORCH = "torch==2.13.0"  # installed where there is none; one that is there stays


def pip_install(python: str, *arguments: str, quiet: bool = False) -> bool:
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", "-q", *arguments]
    return subprocess.run(command, capture_output=quiet).returncode == 0


def has(python: str, packages: list[str]) -> bool:
    return pip_install(python, "--dry-run", "--no-index", "--isolated", *packages, quiet=True)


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
    works = Path(python).exists() and has(python, ["pip"])
    if not works and subprocess.call([sys.executable, "-m", "venv", str(ROOT / ".venv")]):
        sys.exit("Could not make .venv. On Debian and Ubuntu, install python3-venv first.")
    if not has(python, [*packages, "minilora"]):
        print("Installing into .venv; this happens once.", file=sys.stderr)
        found = subprocess.run([python, "-m", "pip", "show", "torch"], capture_output=True)
        if found.returncode:
            pip_install(python, TESTED_TORCH)  # with no such build, the next line finds another
        if not pip_install(python, *packages, "--editable", str(ROOT)):
            sys.exit("pip failed; its message is above. Mend that, and run this again.")
    return python


def hand_over(python: str, *arguments: str) -> None:
    if os.name == "nt":  # where exec does not wait
        sys.exit(subprocess.call([python, *arguments]))
    os.execv(python, [python, *arguments])


if __name__ == "__main__":
    script = Path(sys.argv[0]).with_name("train.py")
    hand_over(environment(), str(script), *(sys.argv[1:] or ["--model", "smollm2-135m"]))
