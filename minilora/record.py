"""minilora.json: what it takes to use an adapter as it was trained, beyond what PEFT stores."""

from datetime import datetime
from pathlib import Path

from minilora.config import FORMAT_VERSION, TEMPLATES, check_all, check_version
from minilora.data.chat import Format
from minilora.disk import Json, read_json, reading, write_json, write_text
from minilora.folder.names import FORMAT, RECORD
from minilora.messages import note

# fmt: off
# An adapter may come from anyone. So its record says how its model is loaded and prompted, and
# never what a command trains on, writes or reports to.
MAY_SET = (
    "model", "revision", "tokenizer", "quant", "dtype", "attention",
    "system", "chat_template", "train_on", "max_length", *TEMPLATES,
)
# fmt: on


def write_record(folder: Path, form: Format, facts: Json) -> None:
    settings = {name: getattr(form.config, name) for name in ("quant", "system", *TEMPLATES)}
    record = {"format_version": FORMAT_VERSION, "settings": settings, **facts}
    write_text(folder / FORMAT, form.source)
    write_json(folder / RECORD, record | {"date": form.today.date().isoformat()})


def read_record(adapter: str | None) -> Json:
    """Empty for an adapter that another program wrote."""
    if adapter is None or not (path := Path(adapter, RECORD)).is_file():
        return {}
    record = read_json(path)
    check_version(record.get("format_version"), path)
    with reading(path, "Restore or fetch it again."):
        record["settings"] = dict(record.get("settings", {}))
        if record.get("date"):
            datetime.fromisoformat(record["date"])
    return record


def recorded_settings(record: Json, folder: Path) -> Json:
    settings = {key.replace("-", "_"): value for key, value in record.get("settings", {}).items()}
    if others := [key for key in settings if key not in MAY_SET]:
        note(
            f"Warning: {folder / RECORD} sets {', '.join(map(repr, others))}. That is ignored: "
            "an adapter may set only how its model is loaded and prompted."
        )
    return check_all({key: settings[key] for key in settings if key in MAY_SET}, folder / RECORD)
