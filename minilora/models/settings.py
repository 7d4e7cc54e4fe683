"""A family's typed settings, filled from a config.json."""

from dataclasses import MISSING, fields
from typing import Any, TypeVar

from minilora.system.disk import Json

T = TypeVar("T")


def read_settings(settings_class: type[T], config: Json) -> T:
    """Each field takes the key of its name. A field with no default must have one."""
    dataclass: Any = settings_class
    values = {}
    for field in fields(dataclass):
        if field.name in config or field.default is MISSING:
            values[field.name] = config[field.name]
    return settings_class(**values)
