"""Files in, however they were saved, and out, so that a crash never leaves half of one."""

import codecs
import errno
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from minilora.errors import InputError, RunFailed, WriteFailed
from minilora.system.terminal import note

Json = dict[str, Any]

MAX_DEPTH = 64
# A file may unpack to 256 MiB, or to 200 times its size, but never to more than 2 GiB.
ALWAYS_UNPACKED = 2**28
MAX_RATIO = 200
MAX_UNPACKED = 2**31
FIRST_READ = 2**20  # the bytes that are read for a file's first rows
# These write all text in ASCII, so ASCII that only mentions their escapes would be taken for them.
ESCAPE_BASED = ("utf-7", "hz", "iso2022_jp_2", "iso2022_jp_2004", "iso2022_jp_ext", "iso2022_kr")
# JSON can spell half of a UTF-16 surrogate pair, which is no character.
HALF = re.compile("[\ud800-\udfff]")
ESCAPED_HALF = re.compile(r"\\(?:u|U0000)[dD][89a-fA-F]")
TOO_DEEP = f"nested more than {MAX_DEPTH} deep. Flatten it."
RECODE = "Mend that line, save the file as UTF-8, or for a data file, give --encoding."


def read_bytes(path: Path, size: int = -1) -> bytes:
    """All of them, or the first `size`."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            return unpack(path, size) if is_packed else file.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Check it, or copy it again.") from None


def unpack(path: Path, size: int) -> bytes:
    """A first pass only counts, so a file that is too large is refused before it fills memory."""
    limit = min(max(ALWAYS_UNPACKED, MAX_RATIO * path.stat().st_size), MAX_UNPACKED)
    with gzip.open(path) as stream:
        if stream.seek(limit + 1) > limit:  # It stops at the end, and keeps nothing that it passes.
            raise InputError(
                f"{path} unpacks to more than {limit // 2**20:,} MiB, the limit for a gzip file of "
                "its size. If that is right, unpack it yourself, or split it."
            )
        stream.rewind()
        return stream.read(size)


def read_text(path: Path, encoding: str | None = None, guess: bool = False) -> str:
    """The text of a file, with \\n for every line end. Only with `guess` may it not be Unicode."""
    data = read_bytes(path)
    encoding = encoding or (guess_encoding(data, path) if guess else json.detect_encoding(data))
    try:
        text = data.decode(encoding)
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(f"{path}, line {line}: not valid {encoding}. {RECODE}") from None
    del data  # Each step below may copy the text, and two copies are enough.
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a zero byte, so not {encoding} text. {RECODE}")
    return tidied(text)


def tidied(text: str) -> str:
    text = text.lstrip("\ufeff").rstrip("\x1a")  # a byte order mark, and DOS's end of file
    return re.sub(r"\r{1,2}\n|\r", "\n", text)


def read_starts(path: Path, encoding: str | None, guess: bool) -> Iterator[str]:
    """Ever longer starts of read_text(), and at last all of it. A reader takes what it needs."""
    size = FIRST_READ
    # Only the whole file can show an encoding that is neither UTF-8 nor given.
    with suppress(UnicodeError):
        while len(data := read_bytes(path, size)) == size:
            text = codecs.getincrementaldecoder(encoding or "utf-8")().decode(data)
            if "\0" in text:  # UTF-16 can pass for UTF-8.
                break
            guess &= text.isascii()  # What has been read as UTF-8 must stay so.
            yield tidied(text.rstrip("\r"))  # A \n may follow.
            size *= 8
    del data
    yield read_text(path, encoding, guess)


def guess_encoding(data: bytes, path: Path) -> str:
    import chardet  # --help imports this file, and must work before anything is installed.

    found = chardet.detect(
        data,
        # UTF-16 with no mark is known by its share of zero bytes. In Chinese or Thai rows there are
        # enough of them only at the start, where the names of the columns are.
        max_bytes=200 if 0 in data[:200] else len(data) + 1,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=ESCAPE_BASED,
    )
    encoding = found["encoding"] or "utf-8"  # It has no answer for ASCII with terminal escapes.
    if encoding.startswith(("utf-16", "utf-32")):
        note(f"{path} is read as {encoding}. If that is wrong, give --encoding.")
    elif not encoding.startswith("utf-8") and not data.isascii():
        # Damaged UTF-8 looks like a legacy code page, and only a reader can tell the two apart.
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        sample = data.lstrip(bytes(range(128)))[:100].decode(encoding, "replace")
        note(
            f"{path} is not UTF-8 at line {line}: it has another encoding, or it is UTF-8 that is "
            f"damaged there. It is read as {encoding}, and then has {sample!r}. If that is wrong, "
            "mend that line, or give --encoding."
        )
    return encoding


def check_depth(value: Any, path: object, room: int = MAX_DEPTH) -> None:
    if isinstance(value, dict | list | tuple):
        if not room:
            raise InputError(f"{path} is {TOO_DEEP}")
        for item in value.values() if isinstance(value, dict) else value:
            check_depth(item, path, room - 1)


def check_json(value: Any, source: str, path: object = "it") -> None:
    """`source` is the text of `value`, which shows quickly that most values are fine."""
    if source.count("[") + source.count("{") > MAX_DEPTH:
        check_depth(value, path)
    if not ESCAPED_HALF.search(source):
        return
    if HALF.search(json.dumps(value, ensure_ascii=False, default=str)):
        raise InputError(f"{path} has half of a \\uD800 pair, which is no character. Mend it.")


def read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON, or is nested too deep: {error}. Restore or fetch it again."
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore or fetch it again.")
    check_json(value, text, path)
    return value


def optional_json(path: Path) -> Json:
    """It is empty if there is no such file."""
    return read_json(path) if path.is_file() else {}


def as_list(value: Any) -> list[Any]:
    """Where a setting takes a list, one value may stand alone."""
    return list(value) if isinstance(value, list | tuple) else [value]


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
    except RunFailed:
        raise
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
