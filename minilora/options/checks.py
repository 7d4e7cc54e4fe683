"""A value from a flag, a file or Python becomes its option's type, or is refused."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minilora.errors import InputError, nearest
from minilora.options.config import OPTIONS, Names, Numbers, types_of, words_of
from minilora.system.disk import Json


def checked(name: str, value: Any, where: str) -> Any:
    types = types_of(name)
    words = words_of(name)
    if value in words or (bool in types and isinstance(value, bool)):
        return value
    if str in types and isinstance(value, str | Path):
        return str(value)
    if Names in types:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str | Path) and item != "" for item in items):
            return tuple(str(item) for item in items)
    if Numbers in types:
        return checked_numbers(name, value, where)
    if int in types or float in types:
        return checked_number(name, value, where)
    if words:
        guess = nearest(str(value), words)
        raise InputError(f"{where} is {value!r}. Did you mean {guess}? Valid: {', '.join(words)}.")
    wanted = "a list of names"
    if bool in types:
        wanted = "true or false"
    elif str in types:
        wanted = "text"
    raise InputError(f"{where} is {value!r}, but must be {wanted}.")


def checked_number(name: str, value: Any, where: str) -> float:
    least, most, ends = OPTIONS[name].metadata["range"]
    includes_least = ends.startswith("[")
    includes_most = ends.endswith("]")
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    in_range = least < number < most
    in_range |= includes_least and number == least
    in_range |= includes_most and number == most
    # Below 1, the warm-up is a share of the steps. From 1 up, it is a number of steps.
    must_be_whole = int in types_of(name) or (name == "warmup" and number >= 1)
    if in_range and number.is_integer():
        return int(number)
    if in_range and not must_be_whole:
        return number

    wanted = "a whole number" if must_be_whole else "a number"
    wanted += f" at least {least}" if includes_least else f" above {least}"
    if most < 2**31 or number > most:
        wanted += f" and at most {most}" if includes_most else f" and below {most}"
    raise InputError(f"{where} is {value}, but must be {' or '.join([wanted, *words_of(name)])}.")


def checked_numbers(name: str, value: Any, where: str) -> tuple[int, ...]:
    """Whole numbers and ranges that include both ends, such as `0 4-7` or `0,4-7`."""
    _, most, _ = OPTIONS[name].metadata["range"]
    items = value if isinstance(value, list | tuple | range | set) else [value]
    numbers: set[int] = set()
    for item in items:
        for text in str(item).replace(",", " ").split():
            found = re.fullmatch(r"(\d{1,9})(?:[-–](\d{1,9}))?", text)
            span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
            if not span or span[-1] > most:
                raise InputError(
                    f"{where} has {text!r}, but takes whole numbers from 0 to {most} and rising "
                    "ranges, as in 0 4-7."
                )
            numbers.update(span)
    if not numbers:
        raise InputError(f"{where} is empty. Give some numbers, as in 0 4-7, or leave it out.")
    return tuple(sorted(numbers))


def check_all(values: Json, source: object) -> Json:
    """A value of None counts as not given."""
    result = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in OPTIONS:
            guess = nearest(name, OPTIONS)
            raise InputError(f"{source}: unknown setting {key!r}. Did you mean {guess}?")
        if value is not None:
            result[name] = checked(name, value, f"{source}: {key}")
    return result


def check_arguments(arguments: Json, allowed: Sequence[str], function: str) -> Json:
    """The keyword arguments of a Python function that takes only some of the options."""
    given = check_all(arguments, function)
    for name in given:
        if name not in allowed:
            raise InputError(f"{function} does not take {name}. It takes {', '.join(allowed)}.")
    return given


def check_stored(values: Json, source: object) -> Json:
    """The settings that a run stored, which may also name its plug-ins."""
    options = dict(values)
    plugins = options.pop("plugins", None)
    result = check_all(options, source)
    if not plugins:
        return result
    if not isinstance(plugins, dict) or not all(isinstance(name, str) for name in plugins.values()):
        raise InputError(f"{source}: plugins is {plugins!r}, but must be a table of names.")
    return result | {"plugins": plugins}
