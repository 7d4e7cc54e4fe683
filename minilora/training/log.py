"""Where a run's records go: metrics.jsonl, loss.svg, the terminal, and a tracker if asked.

It only reads the history, so a run trains the same without it.
"""

import importlib.util
import json
import math
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean

from tqdm import tqdm

from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.formats.run_folder.owner import Folder
from minilora.system.disk import Json
from minilora.system.messages import printable
from minilora.training.history import curve, held_out_curves, shown
from minilora.training.plot import curves_svg

Write = Callable[[Json], None]
QUIET_SECONDS = 10  # between redrawn pictures, and between lines when there is no terminal


def check_tracker(name: str | None) -> None:
    if name and importlib.util.find_spec(name) is None:
        raise InputError(f"--report-to {name} needs that package. Run `pip install {name}`.")


@contextmanager
def open_log(
    folder: Folder | None, history: list[Json], steps: int, tracker: str | None, settings: Json
) -> Iterator[Write]:
    """Yields a function to call with each record, once that has been added to `history`."""
    if folder is None:  # Of several processes, only the first has one.
        yield lambda record: None
        return
    steps_done = history[-1]["step"] if history else 0
    with ExitStack() as stack:
        writers = [metrics_file(folder, history)]
        if tracker == "tensorboard":
            writers.append(stack.enter_context(tensorboard(folder, steps_done)))
        if tracker == "wandb":
            writers.append(stack.enter_context(weights_and_biases(folder, settings)))
        writers.append(stack.enter_context(display(folder, history, steps_done, steps)))

        def write(record: Json) -> None:
            for writer in writers:
                writer(record)

        yield write
    draw(folder, history)


def metrics_file(folder: Folder, history: list[Json]) -> Write:
    # It begins again from the checkpoint's history, so that a resumed run has each step just once.
    folder.write(names.METRICS, "".join(json.dumps(record) + "\n" for record in history))
    return lambda record: folder.append(names.METRICS, json.dumps(record) + "\n")


@contextmanager
def tensorboard(folder: Folder, steps_done: int) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the checkpoint are about to be repeated, so their first records are hidden.
    first_repeated = steps_done + 1 if steps_done else 0
    with folder.adopting(names.EVENTS):
        board = SummaryWriter(str((folder.path / names.EVENTS).parent), purge_step=first_repeated)

    def write(record: Json) -> None:
        for key, value in numbers(record).items():
            board.add_scalar(key, value, record["step"])

    with board:
        yield write


@contextmanager
def weights_and_biases(folder: Folder, settings: Json) -> Iterator[Write]:
    import wandb

    path = folder.destination  # wandb keeps its files in there, and minilora never touches them.
    group = f"{path.name}-{zlib.crc32(bytes(path.resolve())):x}"  # It joins a run and its resumes.
    try:
        remote = wandb.init(project="minilora", dir=path, group=group, config=settings)
    except wandb.Error as error:
        raise InputError(f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    try:
        yield lambda record: remote.log(numbers(record), step=record["step"])
    finally:
        remote.finish()


def numbers(record: Json) -> Json:
    return {key: value for key, value in record.items() if key != "step" and value is not None}


@contextmanager
def display(folder: Folder, history: list[Json], steps_done: int, steps: int) -> Iterator[Write]:
    """A bar, or with no terminal a line now and then, and loss.svg."""
    layout = "{bar:20} {n_fmt}/{total_fmt} steps{postfix}, {remaining} left"
    bar = tqdm(total=steps, initial=steps_done, bar_format=layout, disable=None)
    shown_at = -math.inf

    def write(record: Json) -> None:
        nonlocal shown_at
        step = record["step"]
        if "eval_loss" in record:
            tqdm.write(
                printable(f"step {step}/{steps}: held-out {figures_text(record)}"), sys.stderr
            )
            draw(folder, history)
            return
        speed = record["tokens"] / record["seconds"]
        text = f"loss {shown('loss', record['loss'])}, {speed:,.0f} tokens/s"
        if "skipped" in record:
            text += ", skipped (overflow)"
        bar.set_postfix_str(text, refresh=False)
        bar.update()
        due = step == steps or time.monotonic() - shown_at > QUIET_SECONDS
        if bar.disable and (due or "skipped" in record):
            seconds = fmean(point.value for point in curve(history[-50:], "seconds"))
            left = tqdm.format_interval((steps - step) * seconds)
            tqdm.write(f"step {step}/{steps}: {text}, {left} left", sys.stderr)
        if due:
            shown_at = time.monotonic()
            draw(folder, history)

    with bar:
        yield write


def figures_text(evaluation: Json) -> str:
    figures = [key.removeprefix("eval_") for key in evaluation if key != "step"]
    return ", ".join(f"{name} {shown(name, evaluation[f'eval_{name}'])}" for name in figures)


def draw(folder: Folder, history: list[Json]) -> None:
    scores = held_out_curves(history)
    losses = {"training": curve(history, "loss"), "held-out": scores.pop("loss", [])}
    # An empty first curve leaves the held-out one its colour.
    panels = {name: {"training": [], "held-out": points} for name, points in scores.items()}
    folder.write(names.PLOT, curves_svg({"loss": losses} | panels))
