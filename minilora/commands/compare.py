"""`compare`: runs side by side, with the settings that differ, their scores, and their curves."""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path

from minilora.commands.ranking import Entry, is_same_test, verdict
from minilora.commands.single_file import claim_file, write_file
from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.options.config import ONE_OFF, Config, flag, options_of
from minilora.options.toml_file import read_toml
from minilora.system.disk import Json
from minilora.system.memory import GIB
from minilora.system.messages import note, printable
from minilora.training.history import curve, held_out_curves, shown
from minilora.training.past_run import run_of
from minilora.training.plot import curves_svg

LONGEST_CELL = 40


def compare(folders: list[str], config: Config) -> None:
    if not folders:
        raise InputError("compare needs the folders of runs, as in `compare runs/a runs/b`.")
    entries = [read_entry(folder) for folder in dict.fromkeys(folders)]
    if config.output is not None:
        if not config.output.lower().endswith(".svg"):
            raise InputError(f"--output is {config.output!r}, but is a picture. End it in .svg.")
        picture = claim_file(config.output, "--output", config.overwrite)
        write_file(picture, curves_svg(panels(entries)))

    differing = differing_settings(entries)
    if config.json:
        for entry in entries:
            print(json.dumps(as_json(entry, differing)))
    else:
        print(printable(table(entries, differing)))
    scored = [entry for entry in entries if entry.scores]
    for entry in entries:
        if not entry.scores:
            note(f"Warning: {entry.name} has no held-out scores, so it cannot be ranked.")
    if len(scored) > 1 and is_same_test(scored):
        print(printable(verdict(scored)), file=sys.stderr if config.json else sys.stdout)
    if config.output:
        note(f"The curves are in {config.output}.")
    else:
        note("--output FILE.svg draws the curves.")


def read_entry(folder: str) -> Entry:
    run = run_of(folder)
    if run is None:
        raise InputError(
            f"{folder} is no run: it lacks {names.SETTINGS} or {names.METRICS}. Give folders that "
            "train wrote, as in `compare runs/*`."
        )
    stored = asdict(Config()) | read_toml(run.folder / names.SETTINGS)
    settings = {name: stored[name] for name in options_of("train")}
    settings |= {f"{kind} plug-in": name for kind, name in (stored["plugins"] or {}).items()}
    step = run.best_step()
    found = [record for record in run.history if "eval_loss" in record and record["step"] == step]
    scores = {key.removeprefix("eval_"): value for record in found for key, value in record.items()}
    scores.pop("step", None)
    peak = run.progress().peak_memory
    return Entry(folder, run, settings, run.origin(), step if found else None, scores, peak)


def differing_settings(entries: list[Entry]) -> list[str]:
    every = dict.fromkeys(name for entry in entries for name in entry.settings)
    first = entries[0].settings
    return [
        name
        for name in every
        if name not in (*ONE_OFF, "output")
        and any(entry.settings.get(name) != first.get(name) for entry in entries)
    ]


def as_json(entry: Entry, differing: list[str]) -> Json:
    return {
        "run": entry.name,
        "settings": {name: entry.settings.get(name) for name in differing},
        "steps": entry.run.last_step,
        "best_step": entry.best_step,
        **{f"eval_{name}": value for name, value in entry.scores.items()},
        "seconds": entry.seconds,
        "peak_gib": round(entry.peak_memory / GIB, 3) or None,
    }


def table(entries: list[Entry], differing: list[str]) -> str:
    figures = dict.fromkeys(name for entry in entries for name in entry.scores)
    settings = [name if " " in name else flag(name) for name in differing]
    rows = [["run", *settings, *figures, "best step", "minutes", "peak GiB"]]
    for entry in entries:
        row = [entry.name, *(cell(entry.settings.get(name)) for name in differing)]
        for name in figures:
            row.append(shown(name, entry.scores[name]) if name in entry.scores else "-")
        best = "-" if entry.best_step is None else f"{entry.best_step:,}"
        row.append(f"{best} of {entry.run.last_step:,}")
        row.append(f"{entry.seconds / 60:.1f}")
        row.append(f"{entry.peak_memory / GIB:.2f}" if entry.peak_memory else "-")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)


def cell(value: object) -> str:
    if isinstance(value, tuple):
        value = " ".join(map(str, value)) or None
    if value is None:
        return "-"
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    text = printable(re.sub(r"[\n\t]", lambda found: repr(found[0])[1:-1], text))
    is_long_path = len(text) > LONGEST_CELL and Path(text).is_absolute()
    return f"...{text[-LONGEST_CELL:]}" if is_long_path else text


def panels(entries: list[Entry]) -> dict[str, dict]:
    held_out = {entry.name: held_out_curves(entry.run.history) for entry in entries}
    figures = dict.fromkeys(name for curves in held_out.values() for name in curves)
    drawn = {}
    for figure in figures:
        drawn[f"held-out {figure}"] = {run: held_out[run].get(figure, []) for run in held_out}
    if not all(held_out.values()):
        drawn["training loss"] = {entry.name: curve(entry.run.history, "loss") for entry in entries}
    return drawn
