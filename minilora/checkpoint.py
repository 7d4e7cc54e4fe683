"""All that a run needs to go on exactly where it was, in one file that is replaced atomically.

Data order and dropout follow from the seed and the step, so no generator state is stored.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from minilora.config import FORMAT_VERSION, Config, check_version, flag
from minilora.disk import Json, reading, replacing
from minilora.messages import InputError, note
from minilora.models.trainable import trainable
from minilora.step import Learner

FILE = Path("checkpoint", "state.pt")
SECONDS = 600  # the longest stretch of work that a crash may cost
# fmt: off
MAY_CHANGE = {
    # These change at most the rounding and the dropout masks.
    "device", "attention", "micro_tokens", "checkpointing", "max_memory", "shard", "compile",
    "eval_every", "save_every", "patience", "report_to", "output", "resume", "overwrite",
    "dry_run", "json",
    # Files may move. What is compared is the tokens that they give.
    "data", "eval_data", "chat_template", "tokenizer",
}
# fmt: on


@dataclass
class Progress:
    """What a run has decided and done so far. A new run starts with none of it."""

    settings: Json = field(default_factory=dict)
    data: dict[str, str] = field(default_factory=dict)  # fingerprints of the examples
    date: str | None = None  # some chat templates write it
    dtype: str | None = None
    split: tuple[int, bool] | None = None  # tokens in a pass, and checkpointing
    untrained: list[int] = field(default_factory=list)  # tokens that the base never learnt
    answer_before: str | None = None
    history: list[Json] = field(default_factory=list)  # the lines of metrics.jsonl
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


def save_checkpoint(folder: Path | None, progress: Progress, learner: Learner) -> None:
    """Of several processes only the first has a folder, and the others write nothing."""
    if folder is None:
        return
    state = vars(progress) | {
        "format_version": FORMAT_VERSION,
        "split": (learner.micro_tokens, learner.model.checkpointing),
        "weights": {name: param.detach() for name, param in trainable(learner.model).items()},
        "optimizer": learner.optimizer.state_dict(),
        "scaler": learner.scaler.state_dict(),
    }
    with replacing(folder / FILE) as aside, open(aside, "wb") as file:
        torch.save(state, file)


def load_checkpoint(folder: Path) -> Progress:
    if not (path := folder / FILE).is_file():
        if any(folder.glob("*model*.safetensors")):
            raise InputError(
                f"{folder} has trained weights but no checkpoint to resume. "
                "Train further with --adapter and a new --output, or start again with --overwrite."
            )
        note(f"{folder} has no checkpoint yet, so the run starts from step 0.")
        return Progress()
    with reading(path, "Restore it from a copy, or start again with --overwrite."):
        state = torch.load(path, "cpu", weights_only=True)
    check_version(state.pop("format_version", None), path)
    return Progress(**state)


def restore(learner: Learner, progress: Progress) -> None:
    for name, param in trainable(learner.model).items():
        param.data.copy_(progress.weights.pop(name))
    learner.optimizer.load_state_dict(progress.optimizer)
    progress.optimizer = {}
    if progress.scaler:
        learner.scaler.load_state_dict(progress.scaler)


def check_settings(progress: Progress, config: Config) -> None:
    before, now = asdict(Config()) | progress.settings, asdict(config)
    changed = [name for name in now if name not in MAY_CHANGE and before[name] != now[name]]
    if "dtype" in changed and config.dtype in ("auto", progress.dtype):
        changed.remove("dtype")
    if changed:
        listed = ", ".join(f"{flag(name)} {before[name]!r} -> {now[name]!r}" for name in changed)
        raise InputError(
            f"--resume needs the run's own settings, and these changed: {listed}. Drop them, or "
            "start a new run from its weights with --adapter."
        )


def check_data(progress: Progress, fingerprints: dict[str, str]) -> None:
    for name, before in progress.data.items():
        if fingerprints[name] != before:
            raise InputError(
                f"The {name} data changed since the checkpoint: the files, the chat template or "
                "the tokenizer give other tokens. Restore them, or start a new run with --adapter."
            )
