"""All that a run needs to go on exactly where it was, in one file that is replaced atomically.

Data order and dropout follow from the seed and the step, so no generator state is stored.
"""

import zipfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from minilora.config import check_version
from minilora.disk import Json, reading
from minilora.folder import names
from minilora.folder.listing import read_listing
from minilora.folder.owner import Folder
from minilora.messages import InputError
from minilora.models.trainable import trainable
from minilora.step import Learner

FILE = Path(names.CHECKPOINT)
VERSION = 2  # version 1 lacks `base` and `adapter`, which then keep their defaults
SECONDS = 600  # the longest stretch of work that a crash may cost


@dataclass
class Progress:
    """What a run has decided and done so far. A new run starts with none of it."""

    settings: Json = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)  # fingerprints of the examples
    base: Json = field(default_factory=dict)  # its Hub commit, fingerprint and config.json
    adapter: dict[str, str] = field(default_factory=dict)  # fingerprints of the one it started from
    date: str | None = None  # some chat templates write it
    dtype: str | None = None
    split: tuple[int, bool] | None = None  # tokens in a pass, and checkpointing
    untrained: list[int] = field(default_factory=list)  # tokens that the base never learnt
    answer_before: str | None = None
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl
    kept: tuple[int, float] | None = None  # the step and the held-out loss of what best/ holds
    # The learner's state, held here only from `load_checkpoint` until `restore`.
    weights: Json = field(default_factory=dict)
    optimizer: Json = field(default_factory=dict)
    scaler: Json = field(default_factory=dict)

    @property
    def step(self) -> int:
        """How many steps are done."""
        return self.history[-1]["step"] if self.history else 0

    def curve(self, key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in self.history if line.get(key) is not None]

    def best(self) -> tuple[int, float]:
        """The first step with the lowest held-out loss, and that loss."""
        return min(self.curve("eval_loss"), key=lambda point: point[1])

    def origin(self) -> Json:
        """What must stay the same for a run to be the same run."""
        fields = ("settings", "data", "base", "adapter", "date", "dtype")
        return {name: getattr(self, name) for name in fields}


def save_checkpoint(folder: Folder | None, progress: Progress, learner: Learner) -> None:
    """Of several processes only the first has a folder, and the others write nothing."""
    if folder is None:
        return
    state = vars(progress) | {
        "format_version": VERSION,
        "split": (learner.micro_tokens, learner.model.checkpointing),
        "weights": {name: param.detach() for name, param in trainable(learner.model).items()},
        "optimizer": learner.optimizer.state_dict(),
        "scaler": learner.scaler.state_dict(),
    }
    del state["kept"]  # best/ can change after this checkpoint, so it has a record of its own
    with folder.writing(names.CHECKPOINT) as aside, open(aside, "wb") as file:
        torch.save(state, file)


def load_checkpoint(folder: Path) -> Progress:
    path = folder / FILE
    remedy = remedy_for_damage(folder)
    with reading(path, remedy):
        # torch.save writes a zip file with a checksum for each part, which torch.load ignores.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("its content does not match its checksums")
        state = torch.load(path, "cpu", weights_only=True)
        version = state.pop("format_version")
    check_version(version, path, VERSION)
    with reading(path, remedy):
        return Progress(**state)


def remedy_for_damage(folder: Path) -> str:
    remedy = "Restore it from a copy, or start again with --overwrite."
    listed, saved = read_listing(folder).files, []
    for option, file in (("--adapter", "adapter_config.json"), ("--model", "config.json")):
        for name in (file, f"{names.BEST}/{file}"):
            if name in listed and (folder / name).is_file():  # a config.json may be the user's
                saved.append(f"{option} {(folder / name).parent}")
    if saved:
        remedy += f" A new run can go on from the saved weights, with {' or '.join(saved)}."
    return remedy


def restore(learner: Learner, progress: Progress) -> None:
    params = trainable(learner.model)
    saved_shapes = {name: weight.shape for name, weight in progress.weights.items()}
    if saved_shapes != {name: param.shape for name, param in params.items()}:
        raise InputError(
            "The checkpoint's weights do not fit this model. Give the --model, and any --adapter, "
            "that the run started with."
        )
    for name, param in params.items():
        param.data.copy_(progress.weights.pop(name))
    learner.optimizer.load_state_dict(progress.optimizer)
    progress.optimizer = {}
    if progress.scaler:
        learner.scaler.load_state_dict(progress.scaler)
