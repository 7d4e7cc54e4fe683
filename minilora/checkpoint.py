"""All that a run needs to go on exactly where it was, in one file that is replaced atomically.

Data order and dropout follow from the seed and the step, so no generator state is stored.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from minilora.config import FORMAT_VERSION, Config, check_version, flag
from minilora.disk import Json, reading, replacing
from minilora.messages import InputError, note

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


def save_checkpoint(folder: Path, config: Config, state: Json) -> None:
    state = state | {"format_version": FORMAT_VERSION, "settings": asdict(config)}
    with replacing(folder / FILE) as aside, open(aside, "wb") as file:
        torch.save(state, file)


def load_checkpoint(folder: Path) -> Json:
    """Empty if the run had not saved one yet."""
    if not (path := folder / FILE).is_file():
        if any(folder.glob("*model*.safetensors")):
            raise InputError(
                f"{folder} has trained weights but no checkpoint to resume. "
                "Train further with --adapter and a new --output, or start again with --overwrite."
            )
        note(f"{folder} has no checkpoint yet, so the run starts from step 0.")
        return {}
    with reading(path, "Restore it from a copy, or start again with --overwrite."):
        state = torch.load(path, "cpu", weights_only=True)
    check_version(state.get("format_version"), path)
    return state


def check_settings(state: Json, config: Config) -> None:
    before, now = asdict(Config()) | state["settings"], asdict(config)
    changed = [name for name in now if name not in MAY_CHANGE and before[name] != now[name]]
    if "dtype" in changed and config.dtype in ("auto", state["dtype"]):
        changed.remove("dtype")
    if changed:
        listed = ", ".join(f"{flag(name)} {before[name]!r} -> {now[name]!r}" for name in changed)
        raise InputError(
            f"--resume needs the run's own settings, and these changed: {listed}. Drop them, or "
            "start a new run from its weights with --adapter."
        )


def check_data(state: Json, fingerprints: dict[str, str]) -> None:
    for name, fingerprint in fingerprints.items():
        if state["data"][name] != fingerprint:
            raise InputError(
                f"The {name} data changed since the checkpoint: the files, the chat template or "
                "the tokenizer give other tokens. Restore them, or start a new run with --adapter."
            )


@contextmanager
def catching_signals() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM only set the event, so that the step can finish. A second Ctrl-C stops."""
    asked = threading.Event()

    def handle(number: int, frame: object) -> None:
        if asked.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        asked.set()

    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    earlier = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
