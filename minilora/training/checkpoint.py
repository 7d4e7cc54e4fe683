"""All that a run needs to go on exactly where it was, in one file that is replaced atomically.

Data order and dropout follow from the seed and the step, so no generator state is stored.
"""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from minilora.data.examples import Examples
from minilora.formats.run_folder import names
from minilora.formats.run_folder.owner import Folder
from minilora.formats.version import FORMAT_VERSION, check_version, migrated
from minilora.system.disk import Json, reading
from minilora.system.gpu_memory import peak_memory
from minilora.training.history import Evaluation
from minilora.training.state import TrainState

CORRECTED = (
    "This run is from an older minilora, and its rows now give other tokens, so today's are used. "
    "CHANGELOG.md lists what was corrected. An edit to its files would show in the same way."
)


@dataclass
class Origin:
    """What must stay the same for a resumed run to be the same run."""

    settings: Json = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)  # fingerprints of the examples
    base: Json = field(default_factory=dict)  # its Hub commit, fingerprint and config.json
    adapter: dict[str, str] = field(default_factory=dict)  # fingerprints of the one it started from
    date: str | None = None  # Some chat templates write it.
    dtype: str | None = None
    held_out: Json = field(default_factory=dict)  # counts, and a fingerprint of the rows themselves
    shared: Json = field(default_factory=dict)  # the system text and tools that an adapter brought

    def may_be_corrected(self, held_out: Examples) -> bool:
        """Can other tokens be due to a newer minilora alone, and not to other rows?"""
        cells = held_out.row_fingerprint()
        # Skipping a row that was once trained on moves the old split, too.
        same_rows = self.held_out.get("fingerprint", cells) == cells or held_out.counts.skipped > 0
        return same_rows and self.settings.get("format_version") != FORMAT_VERSION


def fields_in(stored: Json, record: object) -> Json:
    """An older version stored fewer of a record's fields."""
    return {name: stored[name] for name in vars(record) if name in stored}


def origin_in(stored: Json) -> Origin:
    origin = Origin(**fields_in(stored, Origin()))
    origin.settings = migrated(origin.settings, origin.settings.get("format_version", 1))
    return origin


@dataclass
class Progress:
    """What a run has decided and seen so far, beside its train state. A new run has none of it."""

    origin: Origin = field(default_factory=Origin)
    history: list[Json] = field(default_factory=list)
    split: tuple[int, float] | None = None  # the slots in a pass, and the share that is recomputed
    untrained: list[int] = field(default_factory=list)  # the tokens that the base never learnt
    answer_before: str | None = None
    peak_memory: int = 0  # bytes, also before a resume
    start_weights: dict[str, torch.Tensor] = field(default_factory=dict)  # what an objective saw
    # What best/ holds. It can change after a checkpoint, so it has a record of its own.
    kept: Evaluation | None = None


def save_checkpoint(folder: Folder, progress: Progress, state: TrainState) -> None:
    progress.peak_memory = max(progress.peak_memory, peak_memory(state.model.device.type))
    contents = {
        "format_version": FORMAT_VERSION,
        **vars(progress.origin),
        "history": progress.history,
        "split": (state.micro_tokens, state.model.checkpointing),
        "untrained": progress.untrained,
        "answer_before": progress.answer_before,
        "peak_memory": progress.peak_memory,
        "start_weights": progress.start_weights,
        **state.state_dict(),
    }
    with folder.writing(names.CHECKPOINT) as aside, open(aside, "wb") as file:
        torch.save(contents, file)


def load_checkpoint(folder: Path, only_looking: bool = False) -> tuple[Progress, Json]:
    """The progress, and what TrainState.load_state_dict() takes.

    When `only_looking`, its tensors stay on the disk, unchecked.
    """
    path = folder / names.CHECKPOINT
    remedy = (
        "Restore it from a copy, or start again with --overwrite. A new run can go on from any "
        f"weights that were saved in {folder} or in its best/, with --adapter or --model."
    )
    with reading(path, remedy):
        # torch.save writes a zip file with a checksum for each part, which torch.load ignores.
        with zipfile.ZipFile(path) as archive:
            if not only_looking and archive.testzip() is not None:
                raise ValueError("its content does not match its checksums")
        saved = torch.load(path, "cpu", weights_only=True, mmap=only_looking)
        version = saved["format_version"]
    check_version(version, path)
    with reading(path, remedy):
        progress = Progress(origin_in(saved), **fields_in(saved, Progress()))
        train_state = {name: saved[name] for name in ("weights", "optimizer", "scaler")}
        train_state["step"] = saved["step"] if "step" in saved else progress.history[-1]["step"]
    return progress, train_state
