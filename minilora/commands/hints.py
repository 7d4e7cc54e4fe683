"""What to run next, written in the way in which this run was started."""

import os
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Caller:
    from_python: bool = False  # whether it was minilora.train()
    script_flags: tuple[str, ...] | None = None  # for a script with plug-ins, the flags of its own

    def command(self, name: str, *arguments: object) -> str:
        python = "python" if shutil.which("python") == sys.executable else sys.executable
        python = python.removeprefix(os.getcwd() + os.sep)
        beside = Path(sys.argv[0]).parent / f"{name}.py"
        if self.script_flags is not None:
            program = [python, sys.argv[0], name, *self.script_flags]
        elif beside.parent.name == "scripts" and beside.exists():
            program = [python, str(beside)]
        else:
            program = ["minilora", name]
        return shlex.join([*program, *map(str, arguments)])

    def resume(self, folder: Path) -> str:
        if self.from_python:
            return f"Call minilora.train() again, with output={str(folder)!r} and resume=True."
        return self.command("train", "--output", folder, "--resume")

    def evaluate(self, option: str, folder: Path) -> str | None:
        """It is None after minilora.train(), whose plug-ins no command would have."""
        return None if self.from_python else self.command("evaluate", f"--{option}", folder)

    def generate(self, option: str, folder: Path, prompt: str, needed: dict[str, str]) -> str:
        """`option` is adapter or model. `needed` names the plug-ins that loading it takes."""
        if self.from_python and needed:
            return f"{load_call(option, folder, needed)}.generate([{prompt!r}])"
        return self.command("generate", f"--{option}", folder, "--prompt", prompt)

    def merge(self, folder: Path, output: Path, needed: dict[str, str]) -> str:
        if self.from_python and needed:
            return f"{load_call('adapter', folder, needed)}.save({str(output)!r}, merged=True)"
        return self.command("merge", "--adapter", folder, "--output", output)


def load_call(option: str, folder: Path, needed: dict[str, str]) -> str:
    plugins = "".join(f", {kind}={name}" for kind, name in needed.items())
    return f"minilora.load({option}={str(folder)!r}{plugins})"
