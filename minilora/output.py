"""The output folder: one writer at a time, and earlier results are never replaced unasked."""

import errno
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from minilora.config import Config
from minilora.disk import sync
from minilora.messages import InputError, note

# fmt: off
RESULTS = (
    "adapter_config.json", "adapter_model.*", "minilora.json", "format.jinja", "run.toml",
    "metrics.jsonl", "loss.svg", "checkpoint", "best", "tensorboard",
    "config.json", "generation_config.json", "model.safetensors*", "model-*.safetensors",
    "tokenizer.json", "tokenizer_config.json", "chat_template.jinja",
)
# fmt: on
CARD_MARK = "with minilora"  # a README.md without it is somebody's own


def results(folder: Path) -> list[Path]:
    found = [path for pattern in RESULTS for path in sorted(folder.glob(pattern))]
    if (card := folder / "README.md").is_file() and CARD_MARK.encode() in card.read_bytes():
        found.append(card)
    return found


def clear(folder: Path) -> None:
    """Remove earlier results, and nothing else. The checkpoint first, so none outlives its run."""
    if not any(any(folder.glob(sign)) for sign in ("run.toml", "adapter_*", "model*.safetensors")):
        return  # a config.json or best/ on its own is somebody else's
    for path in sorted(results(folder), key=lambda path: path.name != "checkpoint"):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def new_folder(model: str) -> Path:
    name = f"{Path(model).name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    options = (Path("runs", f"{name}-{n}" if n > 1 else name) for n in range(1, 1000))
    return next(folder for folder in options if not folder.exists())


def lock(file: IO[bytes]) -> bool:
    """False if another process holds it. The system drops the lock when its process dies."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        note("This drive has no file locks, so take care to start only one run in this folder.")
    return True


@contextmanager
def claim(config: Config, can_resume: bool = True) -> Iterator[Path]:
    """Hold the folder for this process. Nothing in it changes until the caller calls `clear`."""
    folder = Path(config.output).expanduser() if config.output else new_folder(str(config.model))
    for source in (config.model, config.adapter, config.tokenizer):
        if source and Path(source) in (folder.resolve(), folder.resolve() / "best"):
            raise InputError(f"--output {folder} would replace {source}. Choose another folder.")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = open(folder / ".lock", "ab")  # noqa: SIM115
    except OSError as error:
        raise InputError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --output."
        ) from None
    with file:
        if not lock(file):
            raise InputError(
                f"Another run is writing to {folder}. Wait, or choose another --output."
            )
        try:
            if (found := results(folder)) and not (config.resume or config.overwrite):
                resume = "--resume to go on, or " if can_resume else ""
                raise InputError(
                    f"{folder} holds earlier results ({found[0].name}). Choose another --output, "
                    f"or add {resume}--overwrite to replace them."
                )
            yield folder
        finally:
            with suppress(OSError):
                (folder / ".lock").unlink()
                for path in created:  # a refused run leaves no empty folder behind
                    path.rmdir()


@contextmanager
def staged(folder: Path, clearing: bool = False) -> Iterator[Path]:
    """Yields a scratch folder. Its files move in only once all of them are written."""
    aside = folder / ".partial"
    shutil.rmtree(aside, ignore_errors=True)
    try:
        yield aside
        if clearing:
            clear(folder)
        for file in sorted(aside.iterdir()):
            file.replace(folder / file.name)
        sync(folder)
    finally:
        shutil.rmtree(aside, ignore_errors=True)
