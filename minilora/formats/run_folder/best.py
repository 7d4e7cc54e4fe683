"""What best/ holds. It can be ahead of the checkpoint, and a resumed run must not set it back.

So a record beside it keeps its step, its held-out loss and score, and what makes those comparable:
the run's settings, and the fingerprints of its data and its base.
"""

import json
from pathlib import Path

from minilora.formats.run_folder import names
from minilora.formats.run_folder.owner import Folder
from minilora.formats.version import FORMAT_VERSION, check_version
from minilora.system.disk import Json, read_json, reading, write_json


def best_files(folder: Folder) -> list[str]:
    listed = [name for name in folder.listing.files if name.startswith(f"{names.BEST}/")]
    return [name for name in listed if folder.owns(name)]


def write_best_record(staging: Path, evaluation: Json, origin: Json) -> None:
    record = {"format_version": FORMAT_VERSION, **evaluation, "origin": origin}
    write_json(staging / names.BEST_RECORD, record)


def read_best_record(folder: Folder) -> Json | None:
    """None unless best/ holds trained weights. At step 0 it holds only where the run started.

    A run of format version 1 stored no `origin`, so its record has none.
    """
    if not best_files(folder):
        return None
    if folder.owns(names.BEST_RECORD):
        path = folder.path / names.BEST_RECORD
        record = read_json(path)
        check_version(record["format_version"], path)
    else:
        record = record_from_metrics(folder)
    return record if record["step"] else None


def read_metrics(path: Path, remedy: str) -> list[Json]:
    with reading(path, remedy):
        lines = path.read_text(encoding="utf-8").split("\n")[:-1]  # a crash can cut the last one
        records = [json.loads(line) for line in lines if line.strip()]
        for record in records:
            if not all(isinstance(value, int | float | None) for value in record.values()):
                raise ValueError("a figure is no number")
            record["step"] = int(record["step"])
    return records


def record_from_metrics(folder: Folder) -> Json:
    """A run of format version 1 has no record, but its log shows its lowest held-out loss."""
    if not (folder.owns(names.METRICS) and folder.owns(names.SETTINGS)):
        return {"step": 0}
    path = folder.path / names.METRICS
    records = read_metrics(path, "Delete it: a resumed run writes it again.")
    evaluations = [record for record in records if record.get("eval_loss") is not None]
    if not evaluations:
        return {"step": 0}
    lowest = min(evaluations, key=lambda record: record["eval_loss"])
    return {"step": lowest["step"], "loss": lowest["eval_loss"]}
