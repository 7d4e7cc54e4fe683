"""A family's typed settings, filled from a config.json."""

import math
from dataclasses import MISSING, fields
from typing import Any, TypeVar, get_args, get_type_hints

from minilora.errors import InputError
from minilora.system.disk import Json

T = TypeVar("T")

# Each is several times the largest in use. A model is built before its weights are seen, so a
# mistyped size would otherwise cost minutes, or all the memory.
LARGEST = {
    "num_hidden_layers": 2**10,
    "num_attention_heads": 2**12,
    "head_dim": 2**13,
    "hidden_size": 2**17,
    "vocab_size": 2**22,
    "max_position_embeddings": 2**31,
}
LARGEST_OTHER = 2**20


class BadSetting(InputError):
    """A value that no model can have. The remedy is to fix the file, and not to give up on it."""


def read_settings(settings_class: type[T], config: Json) -> T:
    """Each field takes the key of its name. A field with no default must have one."""
    dataclass: Any = settings_class
    hints = get_type_hints(dataclass)
    values = {}
    for field in fields(dataclass):
        if field.name in config or field.default is MISSING:
            values[field.name] = checked(field.name, config[field.name], hints[field.name])
    return settings_class(**values)


def checked(name: str, value: Any, hint: Any) -> Any:
    types = get_args(hint) or (hint,)
    if type(None) in types and value in (None, 0):
        return None
    if bool in types and value not in (True, False, None):
        raise bad(name, value, "true or false")
    if str in types and not isinstance(value, str):
        raise bad(name, value, "a text")
    if float in types:
        return number(name, value)
    if int in types:
        return size(name, value, LARGEST.get(name, LARGEST_OTHER))
    return value


def number(name: str, value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < 1e30:
        raise bad(name, value, "a number that is not negative, with no quotes around it")
    return value


def size(name: str, value: Any, largest: int) -> int:
    if type(value) not in (int, float) or not 1 <= value <= largest or value != math.floor(value):
        raise bad(name, value, f"a whole number from 1 to {largest:,}")
    return int(value)


def window_size(value: Any) -> int:
    return size("sliding_window", value, LARGEST["max_position_embeddings"])


def check_declared_sizes(config: Json) -> None:
    """These hold for a family of the user's too, however that reads its settings."""
    for name, largest in LARGEST.items():
        if config.get(name):
            size(name, config[name], largest)


def bad(name: str, value: Any, wanted: str) -> BadSetting:
    return BadSetting(f"{name} is {repr(value)[:80]}, but must be {wanted}")
