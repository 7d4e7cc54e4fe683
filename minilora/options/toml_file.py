"""Options in a TOML file: a recipe that a user wrote, or the run.toml that a run writes."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from minilora.errors import InputError
from minilora.formats.record import read_record
from minilora.formats.run_folder import names
from minilora.formats.version import FORMAT_VERSION
from minilora.options.checks import check_all, check_stored
from minilora.options.config import ONE_OFF, Config, options_of
from minilora.system.disk import Json, check_depth, read_text

MAX_LENGTH = 2**20
# Each dot in a key is a level of nesting, and tomllib takes quadratic time in their number.
DOTTED_KEY = re.compile(r"^[ \t\[]*([\w-]+(?:\.[\w-]+)+)", re.MULTILINE)
MAX_DOTTED_KEY = 1000


def read_toml(path: Path) -> Json:
    text = read_text(path, guess=True)
    if len(text) > MAX_LENGTH:
        raise InputError(f"{path} has over {MAX_LENGTH:,} characters, so it is no file of options.")
    if max(map(len, DOTTED_KEY.findall(text)), default=0) > MAX_DOTTED_KEY:
        raise InputError(f"{path} is nested too deeply. Write `key = value` lines.")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid TOML: {cause}. Write `key = value` lines.") from None
    check_depth(values, path)
    settings = check_stored(values, path)
    is_on_the_hub = not Path(settings.get("model", "")).is_absolute()
    if is_on_the_hub and path.name == names.SETTINGS and values.get("format_version") in (1, 2):
        # These versions kept the base's commit only beside the adapter.
        commit = read_record(str(path.parent)).get("base_commit")
        settings |= check_all({"revision": commit}, path)
    return settings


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
