"""Options in a TOML file: a recipe that a user wrote, or the run.toml that a run writes."""

import json
import tomllib
from pathlib import Path
from typing import Any

from minilora.errors import InputError
from minilora.formats.version import FORMAT_VERSION, check_version
from minilora.options.checks import check_stored
from minilora.options.config import ONE_OFF, Config, options_of
from minilora.system.disk import Json, read_text


def read_toml(path: Path) -> Json:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. Write `key = value` lines.") from None
    check_version(values.pop("format_version", FORMAT_VERSION), path)
    return check_stored(values, path)


def to_toml(config: Config) -> str:
    """Every setting of a training run. TOML has no null, so an unset one is a comment."""
    lines = [f"format_version = {FORMAT_VERSION}"]
    for name in options_of("train"):
        if name in ONE_OFF:
            continue
        value = getattr(config, name)
        if value is None:
            lines.append(f"# {name} is not set")
        else:
            lines.append(f"{name} = {toml_value(value)}")
    for kind, name in (config.plugins or {}).items():
        lines.append(f"plugins.{kind} = {toml_value(name)}")
    return "\n".join(lines) + "\n"


def toml_value(value: Any) -> str:
    """For these values TOML is JSON, except that it forbids a bare DEL character."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
