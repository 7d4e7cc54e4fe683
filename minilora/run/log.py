"""A run's history, and where it goes: metrics.jsonl, loss.svg, the terminal, and perhaps a tracker.

The history is the lines of metrics.jsonl: a record of each step, and of each evaluation.
"""

import importlib.util
import json
import math
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from minilora.errors import InputError
from minilora.files import names
from minilora.files.folder import Folder
from minilora.options.config import Config
from minilora.system.disk import Json
from minilora.system.terminal import note, printable
from minilora.training.plot import curves_svg

SHARES = ("exact", "number", "reward_accuracy", "token_accuracy", "tied_groups")  # from 0 to 1
QUIET_SECONDS = 5  # between lines of progress, and between redrawn pictures


def curve(history: list[Json], key: str) -> list[tuple[int, float]]:
    return [(record["step"], record[key]) for record in history if record.get(key) is not None]


def training_curves(history: list[Json]) -> dict[str, list[tuple[int, float]]]:
    """What shows how training goes. Advantages sum to 0, so with them the loss shows nothing."""
    curves = {name: curve(history, name) for name in ("reward", "answer_tokens", "tied_groups")}
    return curves if all(curves.values()) else {"loss": curve(history, "loss")}


def held_out_curves(history: list[Json]) -> dict[str, list[tuple[int, float]]]:
    """The loss, and then each further figure of the objective and each metric."""
    keys = dict.fromkeys(key for record in history for key in record if record[key] is not None)
    return {
        key.removeprefix("eval_"): curve(history, key) for key in keys if key.startswith("eval_")
    }


def held_out_figures(history: list[Json], step: int) -> Json:
    """Those of one step. It is empty if there was no evaluation."""
    curves = held_out_curves(history)
    return {name: value for name in curves for at, value in curves[name] if at == step}


def last_step(history: list[Json]) -> int:
    return history[-1]["step"] if history else 0


def ends_in_evaluation(history: list[Json]) -> bool:
    return bool(history) and "eval_loss" in history[-1]


def shown(name: str, value: float | None) -> str:
    if value is None:
        return "not finite"
    if name in SHARES and 0 <= value <= 1:
        return f"{value:.1%}"
    return format(value, ",.1f" if name == "answer_tokens" else ",.4f")


def figures_text(figures: Json) -> str:
    return printable(", ".join(f"{name} {shown(name, value)}" for name, value in figures.items()))


def check_tracker(name: str | None) -> None:
    if name and importlib.util.find_spec(name) is None:
        raise InputError(f"--report-to {name} needs that package. Run `pip install {name}`.")


@contextmanager
def open_log(
    folder: Folder | None, history: list[Json], steps: int, config: Config
) -> Iterator[Callable[[Json], None]]:
    """Yields a function that adds a record to `history`, and passes it on."""
    if folder is None:  # Of several processes, only the first has one.
        yield history.append
        return
    # It begins again from the checkpoint's history, so that a resumed run has each step just once.
    folder.write(names.METRICS, "".join(json.dumps(record) + "\n" for record in history))
    shown_at = -math.inf

    def log(record: Json) -> None:
        nonlocal shown_at
        step = record["step"]
        history.append(record)
        folder.append(names.METRICS, json.dumps(record) + "\n")
        known = {key: value for key, value in record.items() if key != "step" and value is not None}
        track(known, step)
        if "eval_loss" in record:
            text = f"held-out {figures_text(held_out_figures([record], step))}"
        elif "skipped" in record:
            text = "skipped (overflow)"
        elif step == steps or time.monotonic() > shown_at + QUIET_SECONDS:
            shown_at = time.monotonic()
            figures = figures_text({name: record.get(name) for name in training_curves(history)})
            speed = f"{record['tokens'] / record['seconds']:,.0f} tokens/s"
            if config.samples:  # Then the tokens that are trained take the lesser part of a step.
                speed = f"{record['seconds']:.1f} s a step"
            left = tqdm.format_interval((steps - step) * record["seconds"])
            text = f"{figures}, {speed}, {left} left"
        else:
            return
        note(f"step {step}/{steps}: {text}")
        draw_curves(folder, history)

    with open_tracker(folder, config, last_step(history)) as track:
        yield log
    draw_curves(folder, history)


@contextmanager
def open_tracker(folder: Folder, config: Config, done: int) -> Iterator[Callable[[Json, int], Any]]:
    """Yields a function that sends one step's figures to what --report-to names."""
    if config.report_to == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be repeated, so their first records are hidden.
        with folder.adopting(names.EVENTS):
            logs = str(folder.path / "tensorboard")
            board = SummaryWriter(logs, purge_step=done + 1 if done else 0)

        def add_scalars(figures: Json, step: int) -> None:
            for name, value in figures.items():
                board.add_scalar(name, value, step)

        with board:
            yield add_scalars
    elif config.report_to == "wandb":
        import wandb

        path = folder.destination  # wandb keeps files in there, and minilora never touches them.
        # The group joins a run and its resumes.
        group = f"{path.name}-{zlib.crc32(bytes(path.resolve())):x}"
        try:
            remote = wandb.init(project="minilora", dir=path, group=group, config=asdict(config))
        except wandb.Error as error:
            raise InputError(
                f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        with remote:
            yield remote.log
    else:
        yield lambda figures, step: None


def draw_curves(folder: Folder, history: list[Json]) -> None:
    panels = {name: [points] for name, points in training_curves(history).items()}
    for name, points in held_out_curves(history).items():
        # An empty first curve keeps the colours alike.
        panels.setdefault(name, [[]]).append(points)
    legend = ["training", "held-out"][: max(map(len, panels.values()))]
    folder.write(names.PLOT, curves_svg(panels, legend))
