"""Options in a TOML file: a recipe that a user wrote, or the run.toml that a run writes."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from minilora.errors import InputError
from minilora.files import names
from minilora.files.record import FORMAT_VERSION, check_version, read_record
from minilora.files.unlisted import is_marked
from minilora.options.config import ONE_OFF, STORED_ONLY, Config, check_all, options_of
from minilora.system.disk import Json, check_depth, read_text
from minilora.system.terminal import note

MAX_LENGTH = 2**20
# Each dot in a key is a level of nesting, and tomllib takes quadratic time in their number.
DEEP_KEY = r"(?m)^[ \t\[]*+(?:[\w-]++\.){64}"
# What a run of an older format did wherever its settings say nothing.
OLD_DEFAULTS = {"lr": 2e-4, "epochs": 1, "metric": (), "ignore_columns": ("others",)}


def read_toml(path: Path) -> Json:
    text = read_text(path, guess=True)
    try:
        if len(text) > MAX_LENGTH or re.search(DEEP_KEY, text):
            raise ValueError(f"it has over {MAX_LENGTH:,} characters, or a key of 64 parts")
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write `key = value` lines, with nothing nested."
        ) from None
    check_depth(values, path)

    # A run also stores its format version and the names of its plug-ins. A recipe has neither.
    version = values.pop("format_version", FORMAT_VERSION)
    check_version(version, path)
    plugins = values.pop("plugins", None)
    settings = check_all(migrated(values, version), path)
    if plugins:
        if not isinstance(plugins, dict) or set(map(type, plugins.values())) != {str}:
            raise InputError(f"{path}: plugins is {plugins!r}, but must be a table of names.")
        settings["plugins"] = plugins
    is_on_the_hub = not Path(settings.get("model", "")).is_absolute()
    if is_on_the_hub and path.name == names.SETTINGS and version in (1, 2):
        # These versions kept the base's commit only beside the adapter.
        settings |= check_all({"revision": read_record(path.parent).get("base_commit")}, path)
    return settings


def migrated(settings: Json, version: int) -> Json:
    """A stored run's settings, with what its version did by itself spelt out among them."""
    if version == FORMAT_VERSION:
        return settings
    return OLD_DEFAULTS | {"old_split": version, "old_tokens": version == 1} | settings


def with_flags(file: Path, flags: Json) -> Json:
    """The file's settings under the flags. A flag also drops the settings that it outdates."""
    settings = read_toml(file)
    if "epochs" in flags:
        settings.pop("steps", None)  # They would beat these epochs.
    if "data" in flags:  # With other data, this repeats no earlier run.
        for name in STORED_ONLY:
            settings.pop(name, None)
        if settings.get("ignore_columns") == ("others",):
            del settings["ignore_columns"]
    has_other_model = flags.get("model") not in (None, settings.get("model"))
    if has_other_model and len(settings.get("revision", "")) == 40:
        del settings["revision"]  # It is a commit of the file's own model.
    if flags.get("eval_fraction") == 0 and "metric" not in flags and settings.get("metric"):
        settings["metric"] = ()
        note(f"The metric in {file} is not used, since --eval-fraction 0 holds no rows out.")
    settings |= flags

    # A run's own file resumes or replaces only the run that it lies in. An older one also names
    # its output, and still names the original after it was copied.
    is_stored = file.name == names.SETTINGS and is_marked(file.parent, file.name)
    if (
        is_stored
        and "output" not in flags
        and (settings.get("resume") or settings.get("overwrite"))
    ):
        named = settings.setdefault("output", str(file.parent))
        if Path(named).resolve() != file.parent.resolve():
            raise InputError(
                f"{file} names {named} as its output, which is not its own folder. "
                "Add --output to say which run is meant."
            )
    return settings


def to_toml(config: Config) -> str:
    """Every setting of a training run but its output. An unset one is a comment."""
    lines = [f"format_version = {FORMAT_VERSION}"]
    for name in options_of("train"):
        value = getattr(config, name)
        if name not in (*ONE_OFF, "output"):
            line = f"# {name} is not set" if value is None else f"{name} = {toml_value(value)}"
            lines.append(line)
    for kind, name in (config.plugins or {}).items():
        lines.append(f"plugins.{kind} = {toml_value(name)}")
    return "\n".join(lines) + "\n"


def toml_value(value: Any) -> str:
    """For these values TOML is JSON, except that it forbids a bare DEL character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
