# SHIM
# ruff: noqa
from typing import Any

from minilora.options.config import check_all
from minilora.options.toml_file import check_stored


def check_arguments(arguments: Any, allowed: Any, function: str) -> Any:
    return check_all(arguments, function, allowed)
