"""Small files in, and any file out so that a crash never leaves half of one."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minilora.messages import InputError, RunFailed

Json = dict[str, Any]


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")  # as Windows PowerShell saves text
        return data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> Json:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore or fetch it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore or fetch it again.")
    return value


def sync(path: Path) -> None:
    """Push a file or folder to the disk, on the drives that can."""
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write under. It is synced and renamed to `path` only once it is whole."""
    aside = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        aside.write_bytes(b"")
        mode = aside.stat().st_mode
        yield aside
        with suppress(OSError):  # safetensors makes its files owner-only
            aside.chmod(mode)
        sync(aside)
        aside.replace(path)
        sync(path.parent)
    except Exception as error:  # torch and safetensors wrap a full disk in errors of their own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunFailed(
            f"Could not write {path}: {cause}. What was saved before is intact. Make room on "
            "the disk and try again; a training run goes on with --resume."
        ) from error
    finally:
        with suppress(OSError):
            aside.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Json) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
