"""What a check is, how it ends, and the models and commands that checks share."""

import io
import json
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import minilora
from minilora.core.device import Device
from scripts import random_model

Json = dict[str, Any]


class Failed(Exception):
    """The device gave a wrong result."""


class Skipped(Exception):
    """The check cannot run here. Its message says why."""


@dataclass
class Bench:
    """The device under test, and a scratch folder."""

    device: Device
    folder: Path
    kept: dict[Any, Any] = field(default_factory=dict)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self.kept:
            self.kept[key] = make()
        return self.kept[key]

    def new_path(self, name: str) -> Path:
        """It is in a folder of its own, and does not exist yet."""
        parent = self.folder / str(len(list(self.folder.iterdir())))
        parent.mkdir()
        return parent / name

    def model(self, shape: str, **changes: Any) -> Path:
        key = ("model", shape, *changes.items())
        return self.once(
            key, lambda: random_model.write_model(self.new_path(shape), shape, **changes)
        )


class Setting(NamedTuple):
    dtype: str
    attention: str = "auto"
    quant: str = "none"
    more: tuple[str, ...] = ()  # further flags of `train`

    def __str__(self) -> str:
        words = [self.dtype, self.attention, self.quant, *self.more]
        return " ".join(word for word in words if word not in ("auto", "none"))

    def flags(self, device: Device) -> list[str]:
        """Those that train, evaluate and generate all take."""
        flags = ["--device", device.name, "--dtype", self.dtype, "--attention", self.attention]
        return [*flags, "--quant", self.quant]


class Check(NamedTuple):
    name: str
    run: Callable[[Bench], str]  # It returns what it measured, or raises Failed or Skipped.


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise Failed(problem)


def command(*words: object, status: int = 0, **plugins: Any) -> tuple[str, str]:
    """Runs one of minilora's commands in this process. It returns both of its outputs."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        found = minilora.main([str(word) for word in words], **plugins)
    message = err.getvalue().rpartition("minilora: ")[2][-600:].strip()
    if message.startswith("--compile does not work here"):
        raise Skipped(message)
    require(found == status, f"{words[0]} ended with status {found}: {message}")
    return out.getvalue(), err.getvalue()


def curve(run: Path, key: str = "loss") -> list[float]:
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    values = [record[key] for record in records if key in record]
    require(None not in values, f"{key} is not finite: {values}")
    return values


def largest_gap(found: list[float], expected: list[float]) -> float:
    require(len(found) == len(expected), f"there are {len(found)} losses, not {len(expected)}")
    return max(abs(a / b - 1) for a, b in zip(found, expected, strict=True))
