"""minilora.json: what it takes to use an adapter as it was trained, beyond what PEFT stores."""

from datetime import datetime
from functools import partial
from pathlib import Path

from minilora.formats.run_folder.names import RECORD
from minilora.formats.version import FORMAT_VERSION, check_version
from minilora.system.disk import Json, read_json, reading, write_json
from minilora.system.messages import note

# An adapter may come from anyone. So its record says how its model is loaded and prompted, and
# never what a command trains on, writes or reports to.
MAY_SET = (
    *("model", "revision", "tokenizer", "quant", "dtype", "attention"),
    *("system", "chat_template", "train_on", "max_length"),
    *("prompt_template", "response_template", "text_template"),
    *("answer_after", "trust_special_tokens", "ignore_columns"),
)


def write_record(folder: Path, settings: Json, facts: Json) -> None:
    write_json(folder / RECORD, {"format_version": FORMAT_VERSION, "settings": settings, **facts})


def read_record(adapter: str | None) -> Json:
    """It is empty for an adapter that another program wrote."""
    if adapter is None or not Path(adapter, RECORD).is_file():
        return {}
    path = Path(adapter, RECORD)
    record = read_json(path)
    check_version(record.get("format_version"), path)
    with reading(path, "Restore or fetch it again."):
        record["settings"] = dict(record.get("settings", {}))
        record["plugins"] = dict(record.get("plugins", {}))
        record["shared"] = checked_shared(**record.get("shared", {}))
        if record.get("date"):
            datetime.fromisoformat(record["date"])
    return record


def checked_shared(system: str = "", tools: list | None = None, thinking: bool = False) -> Json:
    if not (isinstance(system, str) and isinstance(tools, list | None)):
        raise TypeError("`shared` must hold a text as `system`, and a list as `tools`")
    return {"system": system, "tools": tools, "thinking": bool(thinking)}


def recorded_settings(record: Json, folder: Path) -> Json:
    settings = {key.replace("-", "_"): value for key, value in record.get("settings", {}).items()}
    others = [repr(key) for key in settings if key not in MAY_SET]
    if others:
        note(
            f"Warning: {folder / RECORD} sets {', '.join(others)}. That is ignored: "
            "an adapter may set only how its model is loaded and prompted."
        )
    return {key: value for key, value in settings.items() if key in MAY_SET}


def plugin_name(plugin: object) -> str:
    """A plug-in is recorded by its name alone, which is never used to import anything."""
    while isinstance(plugin, partial):
        plugin = plugin.func
    return str(getattr(plugin, "__name__", type(plugin).__name__))
