"""The parts of a run that a researcher can replace, each by an argument."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.files.peft_config import KNOWN, stated_settings
from minilora.files.record import plugin_name
from minilora.models.load import Family
from minilora.options.config import OPTIONS
from minilora.system.disk import Json, as_list
from minilora.training.objective import Objective

MakeOptimizer = Callable[[dict[str, nn.Parameter], float], torch.optim.Optimizer]
Function = Callable[[list[str], list[str]], float]  # A metric takes responses and their references.


def is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


# What each plug-in must be, in words and as a test.
KINDS = {
    "layer": (
        "a subclass of minilora.LoRALinear itself",
        lambda value: isinstance(value, type) and issubclass(value, LoRALinear),
    ),
    "objective": (
        "an instance of a subclass of minilora.Objective, as in objective=MyObjective(), or a name",
        lambda value: isinstance(value, Objective),
    ),
    "optimizer": (
        "a name, or a function that takes (named_parameters, lr) and returns the optimiser",
        is_function,
    ),
    "family": ("a class that takes config.json as a dict", callable),
    "reward": (
        "a name, or a function that takes (response, row, ended) and returns a number",
        is_function,
    ),
    "metric": (
        "names, or functions that take (responses, references) and return a number",
        lambda value: all(isinstance(one, str) or is_function(one) for one in as_list(value)),
    ),
}


@dataclass(frozen=True)
class Plugins:
    """Only what the user gave. A built-in objective or optimiser is a setting like any other."""

    layer: type[LoRALinear] | None = None
    objective: Objective | None = None
    optimizer: MakeOptimizer | None = None
    family: Family | None = None
    reward: Callable[[str, Json, bool], float] | None = None
    metric: tuple[str | Function, ...] = ()  # functions, and any names that stand among them

    def names(self) -> dict[str, str]:
        """What a run cannot go on without."""
        names = {}
        for kind, plugin in vars(self).items():
            if plugin not in (None, ()):
                names[kind] = ", ".join(map(plugin_name, as_list(plugin)))
        return names


def take_plugins(arguments: Json) -> tuple[Plugins, Json]:
    """Divides a call's keyword arguments into plug-ins and settings, which are not yet checked."""
    plugins: Json = {}
    settings = {}
    for name, value in arguments.items():
        only_names = name in OPTIONS and all(isinstance(one, str) for one in as_list(value))
        if name not in KINDS or only_names:
            settings[name] = value
        elif value is not None:
            wanted, is_right = KINDS[name]
            if not is_right(value):
                raise InputError(f"{name} is {value!r}. Give {wanted}.")
            if value is not LoRALinear and type(value) is not Objective:  # These are the defaults.
                plugins[name] = tuple(as_list(value)) if name == "metric" else value
    taken = "layer" in plugins and KNOWN.intersection(stated_settings(plugins["layer"]) or ())
    if taken:
        raise InputError(
            f"The layer's peft_settings has {min(taken)}, which minilora works out from the "
            "layer itself. Remove it."
        )
    return Plugins(**plugins), settings
