"""`compare`: runs side by side, with the settings that differ, their scores, and their curves."""

import json
from dataclasses import asdict

from minilora.errors import InputError
from minilora.files import names
from minilora.files.folder import claim_file, write_file
from minilora.options.config import Config, options_of
from minilora.run.checkpoint import past_run
from minilora.run.log import held_out_curves, held_out_figures, last_step, training_curves
from minilora.system.disk import Json
from minilora.system.memory import GIB
from minilora.system.terminal import note, printable
from minilora.training.plot import curves_svg

MEASURE = ("objective", "objective plug-in", "beta", "reward", "reward plug-in")
COMPARABLE = "The scores are those of best/, on the same held-out rows. A small gap can be chance."
NOT_COMPARABLE = (
    "Warning: these runs' held-out tokens, objectives or rewards differ, or are unknown, so their "
    "losses cannot be compared, nor their rewards. A --metric can, if all had the same rows: the "
    "same --data and --split-seed, or the same --eval-data."
)


def compare(folders: list[str], config: Config) -> None:
    if not folders:
        raise InputError("compare needs the folders of runs, as in `compare runs/a runs/b`.")
    runs = {folder: read_run(folder) for folder in folders}
    if config.output is not None:
        if not config.output.lower().endswith(".svg"):
            raise InputError(f"--output is {config.output!r}, but is a picture. End it in .svg.")
        write_file(claim_file(config.output, "--output", config.overwrite), picture(runs))

    settings = [run["stored"] for run in runs.values()]
    every = dict.fromkeys(name for of_run in settings for name in of_run)
    differing = [name for name in every if len({of_run.get(name) for of_run in settings}) > 1]
    lines = [summary_of(name, run, differing) for name, run in runs.items()]
    print("\n".join(map(json.dumps, lines)) if config.json else table(lines))
    note(comparability(list(runs.values())))


def read_run(folder: str) -> Json:
    run = past_run(folder)
    if run is None:
        raise InputError(
            f"{folder} is no run: it lacks {names.SETTINGS} or {names.METRICS}. Give folders that "
            "train wrote, as in `compare runs/*`."
        )
    stored = asdict(Config()) | run["stored"]
    plugins = {f"{kind} plug-in": name for kind, name in (stored["plugins"] or {}).items()}
    return run | {"stored": {name: stored[name] for name in options_of("train")} | plugins}


def summary_of(name: str, run: Json, differing: list[str]) -> Json:
    history = run["history"]
    best_step = run["best"] and run["best"]["step"]
    return {
        "run": name,
        "settings": {setting: run["stored"].get(setting) for setting in differing},
        "steps": last_step(history),
        "best_step": best_step,
        **{f"eval_{key}": value for key, value in held_out_figures(history, best_step).items()},
        "seconds": sum(record.get("seconds", 0) for record in history),
        "peak_gib": round(run["peak_memory"] / GIB, 3) or None,
    }


def table(lines: list[Json]) -> str:
    flat = [{"run": line["run"], **line["settings"], **line} for line in lines]
    headings = dict.fromkeys(name for line in flat for name in line if name != "settings")
    rows = [list(headings), *([cell(line.get(name)) for name in headings] for line in flat)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def cell(value: object) -> str:
    if isinstance(value, tuple):
        value = " ".join(map(str, value)) or None
    if isinstance(value, float):
        return f"{value:.5g}"
    return "-" if value is None else repr(str(value))[1:-1]  # repr() writes out a line break.


def comparability(runs: list[Json]) -> str:
    """What the table does not show: whether its figures measure the same thing."""
    measures = set()
    for run in runs:
        tokens = run["best"] and run["data"].get("held-out")
        if not tokens:
            return NOT_COMPARABLE
        measures.add((tokens, *map(run["stored"].get, MEASURE)))
    return NOT_COMPARABLE if len(measures) > 1 else COMPARABLE


def picture(runs: dict[str, Json]) -> str:
    panels = {}
    for kind, curves_of in (("held-out", held_out_curves), ("training", training_curves)):
        by_run = [curves_of(run["history"]) for run in runs.values()]
        for figure in dict.fromkeys(name for curves in by_run for name in curves):
            panels[f"{kind} {figure}"] = [curves.get(figure, []) for curves in by_run]
    return curves_svg(panels, list(runs))
