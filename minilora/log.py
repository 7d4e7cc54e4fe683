"""Where a run's records go: metrics.jsonl, loss.svg, the terminal, and a tracker if asked."""

import importlib.util
import json
import math
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from statistics import fmean

from tqdm import tqdm

from minilora.disk import Json
from minilora.folder import names
from minilora.folder.owner import Folder
from minilora.messages import InputError
from minilora.plot import loss_svg
from minilora.run import Run

Write = Callable[[Json], None]
QUIET_SECONDS = 10  # between redrawn pictures, and between lines when there is no terminal


def check_tracker(name: str | None) -> None:
    if name and importlib.util.find_spec(name) is None:
        raise InputError(f"--report-to {name} needs that package. Run `pip install {name}`.")


def tensorboard(run: Run, folder: Folder, stack: ExitStack) -> Write:
    from torch.utils.tensorboard import SummaryWriter

    # Steps after the checkpoint are about to be repeated, so their first records are hidden.
    repeated = run.progress.step + 1 if run.progress.step else 0
    with folder.adopting(names.EVENTS):
        writer = SummaryWriter(str((folder.path / names.EVENTS).parent), purge_step=repeated)
    board = stack.enter_context(writer)

    def write(record: Json) -> None:
        for key, value in numbers(record).items():
            board.add_scalar(key, value, record["step"])

    return write


def wandb(run: Run, folder: Folder, stack: ExitStack) -> Write:
    import wandb

    path = folder.destination  # wandb keeps its files in there, and minilora never touches them
    group = f"{path.name}-{zlib.crc32(bytes(path.resolve())):x}"  # a run and its resumes
    try:
        remote = wandb.init(project="minilora", dir=path, group=group, config=asdict(run.config))
    except wandb.Error as error:
        raise InputError(f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    stack.callback(remote.finish)
    return lambda record: remote.log(numbers(record), step=record["step"])


def numbers(record: Json) -> Json:
    return {key: value for key, value in record.items() if key != "step" and value is not None}


def metrics_file(run: Run, folder: Folder, stack: ExitStack) -> Write:
    # Begun again from the checkpoint's history, so that a resumed run has each step exactly once.
    lines = [json.dumps(record) + "\n" for record in run.progress.history]
    folder.write(names.METRICS, "".join(lines))
    return lambda record: folder.append(names.METRICS, json.dumps(record) + "\n")


def display(run: Run, folder: Folder, stack: ExitStack) -> Write:
    """A bar, or with no terminal a line now and then, and loss.svg."""
    progress, steps, shown = run.progress, run.steps, -math.inf
    layout = "{bar:20} {n_fmt}/{total_fmt} steps{postfix}, {remaining} left"
    bar = tqdm(total=steps, initial=progress.step, bar_format=layout, disable=None)
    stack.callback(bar.close)

    def write(record: Json) -> None:
        nonlocal shown
        step, evaluation = record["step"], "eval_loss" in record
        due = evaluation or step == steps or time.monotonic() - shown > QUIET_SECONDS
        loss = record["eval_loss" if evaluation else "loss"]
        text = "loss not finite" if loss is None else f"loss {loss:.4f}"
        if evaluation:
            tqdm.write(f"step {step}/{steps}: held-out {text}", sys.stderr)
        else:
            text += f", {record['tokens'] / record['seconds']:,.0f} tokens/s"
            text += ", skipped (overflow)" if "skipped" in record else ""
            bar.set_postfix_str(text, refresh=False)
            bar.update()
            if bar.disable and (due or "skipped" in record):
                seconds = fmean(r["seconds"] for r in progress.history[-50:] if "seconds" in r)
                left = tqdm.format_interval((steps - step) * seconds)
                tqdm.write(f"step {step}/{steps}: {text}, {left} left", sys.stderr)
            shown = time.monotonic() if due else shown
        if due:
            draw(run, folder)

    return write


def draw(run: Run, folder: Folder) -> None:
    curves = {"training": run.progress.curve("loss"), "held-out": run.progress.curve("eval_loss")}
    folder.write(names.PLOT, loss_svg(curves))


@contextmanager
def open_log(run: Run) -> Iterator[Write]:
    """Yields a function that takes each record. Every process keeps them; the first shows them."""
    if run.folder is None:
        yield run.progress.history.append
        return
    trackers = {None: [], "tensorboard": [tensorboard], "wandb": [wandb]}[run.config.report_to]
    with ExitStack() as stack:
        writers = [make(run, run.folder, stack) for make in (metrics_file, *trackers, display)]

        def write(record: Json) -> None:
            run.progress.history.append(record)
            for writer in writers:
                writer(record)

        yield write
    draw(run, run.folder)
