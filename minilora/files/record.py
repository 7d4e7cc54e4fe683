"""minilora.json: what it takes to use an adapter as it was trained, beyond what PEFT stores.

Like each file that minilora stores, it says which version of the format it has.
"""

from datetime import datetime
from functools import partial
from pathlib import Path

from minilora.errors import InputError, reading
from minilora.files.names import RECORD
from minilora.system.disk import Json, read_json, write_json

FORMAT_VERSION = 3


def check_version(version: object, path: Path) -> None:
    if version not in (1, 2, FORMAT_VERSION):
        raise InputError(
            f"{path} has format version {version!r}, and this minilora reads up to version "
            f"{FORMAT_VERSION}. Upgrade minilora."
        )


def write_record(folder: Path, settings: Json, facts: Json) -> None:
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "settings": settings, **facts})


def read_record(adapter: str | Path | None) -> Json:
    """It is empty for an adapter that another program wrote."""
    if not adapter or not Path(adapter, RECORD).is_file():
        return {}
    path = Path(adapter, RECORD)
    record = read_json(path)
    check_version(record.get("format_version"), path)
    with reading(path, "Restore or fetch it again."):
        for table in ("settings", "plugins"):
            record[table] = dict(record.get(table, {}))
        record["shared"] = checked_shared(**record.get("shared", {}))
        if record.get("date"):
            datetime.fromisoformat(record["date"])
    return record


def checked_shared(system: str = "", tools: list | None = None, thinking: bool = False) -> Json:
    if not (isinstance(system, str) and isinstance(tools, list | None)):
        raise TypeError("`shared` must hold a text as `system`, and a list as `tools`")
    return {"system": system, "tools": tools, "thinking": bool(thinking)}


def plugin_name(plugin: object) -> str:
    """A plug-in is recorded by its name alone, which is never used to import anything."""
    while isinstance(plugin, partial):
        plugin = plugin.func
    if isinstance(plugin, str):  # A built-in metric may stand among the user's.
        return plugin
    return getattr(plugin, "__name__", type(plugin).__name__)
