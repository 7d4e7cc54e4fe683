"""A value from a flag, a file or Python becomes its option's type, or is refused."""

import errno
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minilora.errors import InputError, did_you_mean
from minilora.formats.version import FORMAT_VERSION, check_version, migrated
from minilora.options.config import FILE_OPTIONS, OPTIONS, Names, Numbers, types_of, words_of
from minilora.system.disk import HALF, Json

LONGEST_NAME = 255  # bytes, in a file's name


def checked(name: str, value: Any, where: str) -> Any:
    types = types_of(name)
    words = words_of(name)
    if value in words or (bool in types and isinstance(value, bool)):
        return value
    if str in types and isinstance(value, str | Path):
        return checked_text(name, str(value), where)
    if Names in types:
        items = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(item, str | Path) and item != "" for item in items):
            return tuple(checked_text(name, str(item), where) for item in items)
    if Numbers in types:
        return checked_numbers(name, value, where)
    if int in types or float in types:
        return checked_number(name, value, where)
    if words:
        guess = did_you_mean(str(value), words)
        raise InputError(f"{where} is {value!r}. {guess}Valid: {', '.join(words)}.")
    wanted = "a list of names"
    if bool in types:
        wanted = "true or false"
    elif str in types:
        wanted = "text"
    raise InputError(f"{where} is {value!r}, but must be {wanted}.")


def checked_text(name: str, text: str, where: str) -> str:
    if HALF.search(text):
        raise InputError(f"{where} is {text!r}, which is not valid text. Use UTF-8.")
    if name == "encoding":
        try:
            "a".encode(text)
        except (LookupError, ValueError):
            raise InputError(
                f"{where} is {text!r}, which is no encoding. Use a name such as utf-8 or cp1252."
            ) from None
    return checked_path(text, where) if name in (*FILE_OPTIONS, "output", "predictions") else text


def checked_path(text: str, where: str) -> str:
    """Even asking whether such a path exists would raise an error of the system's."""
    try:
        Path(text).expanduser().stat()
    except (OSError, ValueError, RuntimeError) as error:
        too_long = any(len(os.fsencode(part)) > LONGEST_NAME for part in Path(text).parts)
        if too_long or getattr(error, "errno", 0) in (0, errno.ENAMETOOLONG, errno.EACCES):
            cause = "a name is too long" if too_long else getattr(error, "strerror", error)
            raise InputError(
                f"{where} is {text[:300]!r}, which is no usable path ({cause}). Give another."
            ) from None
    return text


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
            guess = did_you_mean(name, OPTIONS)
            raise InputError(f"{source}: unknown setting {key!r}. {guess}--help lists them.")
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


def take_names(plugins: Json) -> Json:
    """Takes out the plug-ins that only name built-in ones. They are settings like any other."""
    settings = {}
    for kind in ("objective", "optimizer", "metric"):
        value = plugins.get(kind)
        entries = value if isinstance(value, list | tuple) else [value]
        if all(isinstance(entry, str) for entry in entries):
            settings[kind] = plugins.pop(kind)
    return settings


def check_stored(values: Json, source: Path) -> Json:
    """The settings that a run stored, which may also name its plug-ins and its format version."""
    options = dict(values)
    plugins = options.pop("plugins", None)
    options.pop("base_is_implied", None)
    version = options.pop("format_version", FORMAT_VERSION)  # A recipe has none.
    check_version(version, source)
    result = check_all(migrated(options, version), source)
    if not plugins:
        return result
    if not isinstance(plugins, dict) or not all(isinstance(name, str) for name in plugins.values()):
        raise InputError(f"{source}: plugins is {plugins!r}, but must be a table of names.")
    return result | {"plugins": plugins}
