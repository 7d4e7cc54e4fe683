"""Files in, however they were saved, and out, so that a crash never leaves half of one."""

import codecs
import errno
import gzip
import json
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minilora.errors import InputError, RunFailed
from minilora.system.messages import note

Json = dict[str, Any]


def read_bytes(path: Path, name: object) -> bytes:
    try:
        data = path.read_bytes()
        is_gzip = data.startswith(b"\x1f\x8b")
        return gzip.decompress(data) if is_gzip else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {cause}. Check it, or copy it again.") from None


def guess_encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    start = data[:200]
    if start.count(0) <= len(start) / 4:
        return "utf-8"
    # It is UTF-16 with no mark, in which every other byte of Latin text is zero.
    zeros_come_second = start[1::2].count(0) > start[::2].count(0)
    return "utf-16-le" if zeros_come_second else "utf-16-be"


def read_text(path: Path, name: object = None) -> str:
    """The text of a file in any usual encoding, with \\n for every line end."""
    name = name or path
    data = read_bytes(path, name)
    encoding = guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        # Real UTF-8 beside the bad bytes means damage, which Windows-1252 would only garble.
        undefined = re.search(rb"[\x81\x8d\x8f\x90\x9d]", data)
        if encoding != "utf-8" or undefined or not data.decode(errors="ignore").isascii():
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{name}, line {line}: not valid {encoding}. Save it as UTF-8."
            ) from None
        note(f"{name} is not UTF-8, so it is read as Windows-1252.")
        text = data.decode("cp1252")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a zero byte, so not text. Save it as UTF-8 text.")
    text = text.lstrip("\ufeff").rstrip("\x1a")  # a byte order mark, and DOS's end of file
    return re.sub(r"\r{1,2}\n|\r", "\n", text)


def read_json(path: Path) -> Json:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore or fetch it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore or fetch it again.")
    return value


@contextmanager
def reading(path: Path, remedy: str = "Delete it and fetch it again.") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file fails in many ways, all with the same remedy
        cause = str(error).partition(". ")[0] or type(error).__name__
        if isinstance(error, pickle.UnpicklingError):
            cause = "it holds something other than plain tensors, which is never run"
        raise InputError(f"{path} is truncated or damaged ({cause}). {remedy}") from None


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
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # torch and safetensors wrap a full disk in errors of their own
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunFailed(
            f"Could not write {path}: {cause}. What was saved before is intact. Make room on "
            "the disk and try again; a training run goes on with --resume."
        ) from error


def partial_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name to write under. It is synced and renamed to `path` only once it is whole."""
    aside = partial_name(path)
    try:
        with write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            aside.write_bytes(b"")
            mode = aside.stat().st_mode
            yield aside
            with suppress(OSError):  # safetensors makes its files owner-only
                aside.chmod(mode)
            sync(aside)
            aside.replace(path)
            sync(path.parent)
    finally:
        with suppress(OSError):
            aside.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as aside:
        aside.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Json) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")
