"""Each stored file says which version of its format it has."""

from pathlib import Path

from minilora.errors import InputError

FORMAT_VERSION = 2  # A checkpoint and a list of files count their own versions.


def check_version(version: object, path: Path, newest: int = FORMAT_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise InputError(
            f"{path} has format version {version!r}, and this minilora reads up to version "
            f"{newest}. Upgrade minilora."
        )
