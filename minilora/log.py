"""Where a run's records go: metrics.jsonl, loss.svg, the terminal, and a tracker if asked."""

import importlib.util
import json
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from minilora.config import Config
from minilora.disk import Json, write_text
from minilora.messages import InputError, RunFailed
from minilora.plot import loss_svg

Write = Callable[[Json], None]
QUIET_SECONDS = 10  # between redrawn pictures, and between lines when there is no terminal


def check_tracker(name: str | None) -> None:
    if name and importlib.util.find_spec(name) is None:
        raise InputError(f"--report-to {name} needs that package. Run `pip install {name}`.")


def curve(history: list[Json], key: str) -> list[tuple[int, float]]:
    return [(record["step"], record[key]) for record in history if record.get(key) is not None]


def open_tracker(config: Config, folder: Path, start: int, stack: ExitStack) -> Write:
    def numbers(record: Json) -> Json:
        return {key: value for key, value in record.items() if key != "step" and value is not None}

    if config.report_to == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be repeated, so their first records are hidden.
        board = SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1 if start else None)
        stack.callback(board.close)

        def write(record: Json) -> None:
            for key, value in numbers(record).items():
                board.add_scalar(key, value, record["step"])

        return write
    if config.report_to == "wandb":
        import wandb

        group = f"{folder.name}-{zlib.crc32(bytes(folder.resolve())):x}"  # a run and its resumes
        try:
            run = wandb.init(project="minilora", dir=folder, group=group, config=asdict(config))
        except wandb.Error as error:
            raise InputError(
                f"wandb: {error} Run `wandb login`, or set WANDB_MODE=offline."
            ) from None
        stack.callback(run.finish)
        return lambda record: run.log(numbers(record), step=record["step"])
    return lambda record: None


@contextmanager
def open_log(
    config: Config, folder: Path | None, history: list[Json], steps: int
) -> Iterator[Write]:
    """Yields a function that takes each record and adds it to `history`. No folder: only that."""
    if folder is None:
        yield history.append
        return
    start, shown = history[-1]["step"] if history else 0, -float("inf")
    # From the checkpoint's history, so that a resumed run has each step exactly once.
    write_text(folder / "metrics.jsonl", "".join(json.dumps(record) + "\n" for record in history))

    def draw() -> None:
        curves = {"training": curve(history, "loss"), "held-out": curve(history, "eval_loss")}
        write_text(folder / "loss.svg", loss_svg(curves))

    def write(record: Json) -> None:
        nonlocal shown
        history.append(record)
        try:
            with open(folder / "metrics.jsonl", "a", encoding="utf-8") as file:
                file.write(json.dumps(record) + "\n")
        except OSError as error:
            raise RunFailed(
                f"Could not write metrics: {error}. Make room, then --resume."
            ) from None
        track(record)
        step, due = record["step"], time.monotonic() - shown > QUIET_SECONDS
        loss = record.get("loss", record.get("eval_loss"))
        text = "loss " + ("not finite" if loss is None else f"{loss:.4f}")
        if "eval_loss" in record:
            tqdm.write(f"step {step}/{steps}: held-out {text}", sys.stderr)
            return draw()
        text += f", {record['tokens'] / record['seconds']:,.0f} tokens/s"
        text += ", skipped (overflow)" * record.get("skipped", False)
        bar.set_postfix_str(text, refresh=False)
        bar.update()
        if bar.disable and (due or step == steps or "skipped" in record):
            recent = [seconds for _, seconds in curve(history[-50:], "seconds")]
            left = tqdm.format_interval((steps - step) * sum(recent) / len(recent))
            tqdm.write(f"step {step}/{steps}: {text}, {left} left", sys.stderr)
        if due:
            shown = time.monotonic()
            draw()

    with ExitStack() as stack:
        track = open_tracker(config, folder, start, stack)
        layout = "{bar:20} {n_fmt}/{total_fmt} steps{postfix}, {remaining} left"
        bar = stack.enter_context(tqdm(total=steps, initial=start, bar_format=layout, disable=None))
        yield write
    draw()
