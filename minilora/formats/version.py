"""Each stored file says which version of its format it has. Older settings are migrated here."""

from pathlib import Path

from minilora.errors import InputError
from minilora.system.disk import Json

FORMAT_VERSION = 3
# What an older run did wherever its settings say nothing.
OLD_DEFAULTS = {"lr": 2e-4, "epochs": 1, "metric": (), "ignore_columns": ("others",)}


def check_version(version: object, path: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version!r}, and this minilora reads up to version "
            f"{FORMAT_VERSION}. Upgrade minilora."
        )


def migrated(settings: Json, version: int) -> Json:
    """A stored run's settings, with what its version did by itself spelt out among them."""
    if version == FORMAT_VERSION:
        return settings
    return OLD_DEFAULTS | {"old_split": version, "old_tokens": version == 1} | settings
