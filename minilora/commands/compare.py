"""`compare`: runs side by side, with the settings that differ, their scores, and their curves."""

import json
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from minilora.commands.single_file import claim_file
from minilora.errors import InputError, did_you_mean
from minilora.formats.run_folder import names
from minilora.formats.run_folder.unlisted import WORKING_MARKS
from minilora.options.config import ONE_OFF, Config, flag, options_of
from minilora.options.toml_file import read_toml
from minilora.system.disk import Json, write_text
from minilora.system.memory import GIB
from minilora.system.messages import note, printable
from minilora.training.checkpoint import Origin
from minilora.training.history import SHARES, curve, held_out_curves, shown
from minilora.training.past_run import PastRun, run_of
from minilora.training.plot import curves_svg

LONGEST_CELL = 40


@dataclass(frozen=True)
class Entry:
    name: str
    run: PastRun
    settings: Json
    origin: Origin
    best_step: int | None  # None if nothing was held out
    scores: dict[str, float | None]  # those of best/, with the loss first
    peak_memory: int

    @property
    def metrics(self) -> list[str]:
        """An objective's own figures are not among them, since lower may be better for those."""
        functions = self.settings.get("metric plug-in")
        return [*(functions.split(", ") if functions else ()), *self.settings["metric"]]

    @property
    def seconds(self) -> float:
        return sum(point.value for point in curve(self.run.history, "seconds"))


def compare(folders: list[str], config: Config) -> None:
    if not folders:
        raise InputError("compare needs the folders of runs, as in `compare runs/a runs/b`.")
    entries = [read_entry(folder) for folder in dict.fromkeys(folders)]
    picture = None
    if config.output is not None:
        if not config.output.lower().endswith(".svg"):
            raise InputError(f"--output is {config.output!r}, but is a picture. End it in .svg.")
        picture = claim_file(config.output, "--output", WORKING_MARKS[names.PLOT], config.overwrite)

    if picture:
        write_text(picture, curves_svg(panels(entries)))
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
        (note if config.json else print)(printable(verdict(scored)))
    note(
        f"The curves are in {config.output}." if picture else "--output FILE.svg draws the curves."
    )


def read_entry(folder: str) -> Entry:
    run = run_of(folder)
    if run is None:
        path = Path(folder).expanduser()
        inside = sorted(file.parent.name for file in path.glob(f"*/{names.SETTINGS}"))
        if inside:
            raise InputError(f"{folder} is no run. Name those inside it, as {path / inside[0]}.")
        beside = [other.name for other in path.parent.glob("*") if other.name != path.name]
        guess = "" if path.exists() else did_you_mean(path.name, beside)
        raise InputError(
            f"{folder} is no run: it lacks {names.SETTINGS} or {names.METRICS}. {guess}Give a "
            "folder that train wrote."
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
        row += [
            shown(name, entry.scores[name]) if name in entry.scores else "-" for name in figures
        ]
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


def is_same_test(entries: list[Entry]) -> bool:
    """Whether the runs held out the same rows, and so can be ranked. It warns where they differ."""
    first, *others = entries
    for entry in others:
        pair = f"{first.name} and {entry.name}"
        tokens = [one.origin.data.get("held-out") for one in (first, entry)]
        rows = [one.origin.held_out.get("fingerprint") for one in (first, entry)]
        if not all(tokens):
            note(f"Warning: nothing shows whether {pair} held out the same rows.")
        elif tokens[0] != tokens[1] and not (all(rows) and rows[0] == rows[1]):
            note(
                f"Warning: {pair} held out different rows, so their scores cannot be compared. "
                "Give all runs the same --data and --split-seed, or the same --eval-data."
            )
            return False
    return True


def verdict(entries: list[Entry]) -> str:
    """By the first metric that all runs have, and then by the loss."""
    shared = [name for name in entries[0].scores if all(has(entry, name) for entry in entries)]
    by = next((name for name in entries[0].metrics if name in shared), "loss")
    if by == "loss" and not have_one_loss(entries):
        by = "reward_accuracy"  # Unlike DPO's loss, this means the same for any beta.
    if by != "loss" and by not in shared:
        return (
            "These runs held out the same rows, but their tokens or objectives differ, so their "
            "losses cannot be compared. Rank them by a --metric."
        )

    def merit(entry: Entry) -> tuple[float, float]:
        return 0 if by == "loss" else entry.scores[by] or 0, -(entry.scores["loss"] or 0)

    best, second, *_ = sorted(entries, key=merit, reverse=True)
    ours = best.scores[by] or 0
    theirs = second.scores[by] or 0
    if merit(best) == merit(second):
        return f"{best.name} and {second.name} are level, with held-out {by} {shown(by, ours)}."
    text = (
        f"{best.name} is {'better' if len(entries) == 2 else 'best'}: held-out {by} "
        f"{shown(by, ours)}, against {shown(by, theirs)} for {second.name}"
    )
    if ours == theirs:
        return f"{text}, and a lower loss."
    count = best.origin.held_out.get("count")
    if by in SHARES and count:
        standard_error = math.sqrt(max(0, ours * (1 - ours) + theirs * (1 - theirs)) / count)
        if ours - theirs < 2 * standard_error:
            return f"{text}. On {count:,} rows, a gap that small can be chance."
    return f"{text}."


def has(entry: Entry, name: str) -> bool:
    return entry.scores.get(name) is not None


def have_one_loss(entries: list[Entry]) -> bool:
    kinds = set()
    for entry in entries:
        objective = [
            entry.settings.get(name) for name in ("objective", "objective plug-in", "beta")
        ]
        kinds.add((entry.origin.data.get("held-out"), *objective))
    return len(kinds) == 1


def panels(entries: list[Entry]) -> dict[str, dict]:
    held_out = {entry.name: held_out_curves(entry.run.history) for entry in entries}
    figures = dict.fromkeys(name for curves in held_out.values() for name in curves)
    drawn = {}
    for figure in figures:
        drawn[f"held-out {figure}"] = {run: held_out[run].get(figure, []) for run in held_out}
    if not all(held_out.values()):
        drawn["training loss"] = {entry.name: curve(entry.run.history, "loss") for entry in entries}
    return drawn
