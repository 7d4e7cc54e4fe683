"""Files in, however they were saved, and out, so that a crash never leaves half of one."""

import errno
import gzip
import io
import json
import os
import pickle
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minilora.errors import InputError, WriteFailed
from minilora.system.messages import note

Json = dict[str, Any]

MAX_DEPTH = 64
# A file may unpack to 256 MiB, or to 200 times its size, but never to more than 2 GiB.
ALWAYS_UNPACKED = 2**28
MAX_RATIO = 200
MAX_UNPACKED = 2**31
# These write all text in ASCII, so ASCII that only mentions their escapes would be taken for them.
ESCAPE_BASED = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
# JSON can spell half of a UTF-16 surrogate pair, which is no character.
HALF = re.compile("[\ud800-\udfff]")
ESCAPED_HALF = re.compile(r"\\(?:u|U0000)[dD][89a-fA-F]")
HALF_A_PAIR = "half of a \\uD800 pair is not a character"
NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def read_bytes(path: Path, name: object) -> bytes:
    try:
        data = path.read_bytes()
        is_gzip = data.startswith(b"\x1f\x8b")
        return unpack(data, name) if is_gzip else data
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {cause}. Check it, or copy it again.") from None


def unpack(data: bytes, name: object) -> bytes:
    """A first pass only counts, so a file that is too large is refused before it fills memory."""
    limit = min(max(ALWAYS_UNPACKED, MAX_RATIO * len(data)), MAX_UNPACKED)
    size = 0
    with gzip.open(io.BytesIO(data)) as stream:
        while block := stream.read(2**22):
            size += len(block)
            if size > limit:
                raise InputError(
                    f"{name} unpacks to more than {limit // 2**20:,} MiB, the limit for a gzip "
                    "file of its size. If that is right, unpack it yourself, or split it."
                )
        stream.rewind()
        return stream.read(size)


def read_text(
    path: Path,
    name: object = None,
    encoding: str | None = None,
    remedy: str = "Save it as UTF-8.",
    guess: bool = False,
) -> str:
    """The text of a file, with \\n for every line end. Only with `guess` may it not be Unicode."""
    name = name or path
    data = read_bytes(path, name)
    chosen = encoding or (detect_encoding(data) if guess else json.detect_encoding(data))
    try:
        text = data.decode(chosen)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{name}, line {line}: not valid {chosen}. {remedy}") from None
    is_guessed = guess and not encoding and not chosen.startswith("utf-8")
    # the first line that is not UTF-8, which must be found while the bytes are still there
    line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1 if is_guessed else 0
    del data  # Each step below may copy the text, and two copies are enough.
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{name}, line {line}: a zero byte, so not {chosen} text. {remedy}")
    text = text.lstrip("\ufeff").rstrip("\x1a")  # a byte order mark, and DOS's end of file
    text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    if is_guessed:
        announce_encoding(name, chosen, text, remedy, line)
    return text


def detect_encoding(data: bytes) -> str:
    import chardet  # --help imports this file, and must work before anything is installed.

    # UTF-16 with no mark is known by its share of zero bytes. In Chinese or Thai rows there are
    # enough of them only at the start, where the names of the columns are.
    examined = 200 if 0 in data[:200] else len(data) + 1
    found = chardet.detect(
        data,
        max_bytes=examined,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=ESCAPE_BASED,
    )
    return found["encoding"] or "utf-8"  # It has no answer for ASCII with terminal escapes.


def announce_encoding(name: object, encoding: str, text: str, remedy: str, bad_line: int) -> None:
    """Damaged UTF-8 looks like a legacy code page, and only a reader can tell the two apart."""
    found = NOT_ASCII.search(text)
    if encoding.startswith("utf"):
        note(f"{name} is read as {encoding}. Is that wrong? {remedy}")
    elif found:
        line = text.count("\n", 0, found.start()) + 1
        before = text[max(0, found.start() - 100) : found.start()].rpartition("\n")[2]
        after = text[found.start() : found.start() + 100].partition("\n")[0]
        note(
            f"{name} is not UTF-8 at line {bad_line}: it has another encoding, or it is UTF-8 that "
            f"is damaged there. It is read as {encoding}. Line {line} then has {before + after!r}. "
            f"Is that wrong? {remedy}"
        )


def depth(value: Any) -> int:
    """It goes a level at a time, since recursion would overflow on the values that it is for."""
    count = 0
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list | tuple)]
        if not containers:
            return count
        count += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container


def check_depth(value: Any, path: Path) -> None:
    if depth(value) > MAX_DEPTH:
        raise InputError(f"{path} is nested more than {MAX_DEPTH} deep. Restore or flatten it.")


def read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid JSON: {cause}. Restore or fetch it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore or fetch it again.")
    check_depth(value, path)
    if ESCAPED_HALF.search(text) and HALF.search(json.dumps(value, ensure_ascii=False)):
        raise InputError(f"{path}: {HALF_A_PAIR}. Restore or fetch it again.")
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
        raise WriteFailed(
            f"Could not write {path}: {cause}. What was saved before is intact. Make room on "
            "the disk."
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
