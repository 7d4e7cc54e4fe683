"""A run's folder, read by a later command. Nothing here changes it, so the run may still go on."""

from dataclasses import dataclass
from pathlib import Path

from minilora.formats.run_folder import names
from minilora.formats.run_folder.best import read_metrics
from minilora.formats.run_folder.unlisted import is_run
from minilora.formats.version import check_version
from minilora.system.disk import Json, read_json, reading
from minilora.training.checkpoint import Origin, Progress, load_checkpoint, origin_in
from minilora.training.history import best_evaluation, evaluations

REMEDY = "Restore it, or resume the run, which writes it again."


@dataclass(frozen=True)
class PastRun:
    folder: Path
    history: list[Json]

    @property
    def last_step(self) -> int:
        return self.history[-1]["step"] if self.history else 0

    def best_step(self) -> int:
        if (self.folder / names.BEST_RECORD).is_file():
            return self.best_record()["step"]
        # Format version 1 has no such record, and no metrics.
        return best_evaluation(self.history, None).step if evaluations(self.history, None) else 0

    def step_of(self, weights: str) -> int:
        """`weights` is the run's folder, or its best/."""
        is_last = Path(weights).expanduser().resolve() == self.folder.resolve()
        return self.last_step if is_last else self.best_step()

    def best_record(self) -> Json:
        path = self.folder / names.BEST_RECORD
        record = read_json(path)
        check_version(record.get("format_version"), path)
        with reading(path, REMEDY):
            return {"step": int(record["step"]), "origin": origin_in(record["origin"])}

    def origin(self) -> Origin:
        """It is empty if both of the files that record it are gone."""
        if (self.folder / names.BEST_RECORD).is_file():
            return self.best_record()["origin"]
        return self.progress().origin

    def progress(self) -> Progress:
        """That of the checkpoint, if there is one. Its tensors stay on the disk."""
        if not (self.folder / names.CHECKPOINT).is_file():
            return Progress()
        return load_checkpoint(self.folder, only_looking=True)[0]


def run_of(weights: str | Path) -> PastRun | None:
    """The run that this folder is, or that it is the best/ of."""
    folder = Path(weights).expanduser()
    if not is_run(folder) and folder.resolve().name == names.BEST:
        folder = folder.resolve().parent
    if not (is_run(folder) and (folder / names.SETTINGS).is_file()):
        return None
    path = folder / names.METRICS
    if path.is_file():
        return PastRun(folder, read_metrics(path, REMEDY))
    return PastRun(folder, PastRun(folder, []).progress().history)
