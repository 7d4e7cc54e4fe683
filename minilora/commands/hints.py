# SHIM
# ruff: noqa
from dataclasses import dataclass
from pathlib import Path

from minilora.system.terminal import command_line


@dataclass(frozen=True)
class Caller:
    from_python: bool = False  # whether it was minilora.train()
    command = staticmethod(command_line)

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
