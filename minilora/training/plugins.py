"""The parts of a run that a researcher can replace, each by an argument."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.formats.peft.config import KNOWN, stated_settings
from minilora.formats.record import plugin_name
from minilora.models.load import Family
from minilora.system.disk import Json
from minilora.training.objective import Objective
from minilora.training.optim import MakeOptimizer


@dataclass(frozen=True)
class Plugins:
    layer: type[LoRALinear] | None = None
    objective: Objective = field(default_factory=Objective)
    optimizer: MakeOptimizer | None = None
    family: Family | None = None

    @property
    def has_objective(self) -> bool:
        return type(self.objective) is not Objective

    @property
    def expand(self) -> Callable[[Json], list[Json]] | None:
        """The objective's own way to read a row, if it has one."""
        if type(self.objective).rows is Objective.rows:
            return None
        return self.objective.rows

    def names(self) -> dict[str, str]:
        given = {
            "layer": self.layer,
            "objective": self.objective if self.has_objective else None,
            "optimizer": self.optimizer,
            "family": self.family,
        }
        return {kind: plugin_name(plugin) for kind, plugin in given.items() if plugin is not None}


def check_plugins(
    layer: Any = None, objective: Any = None, optimizer: Any = None, family: Any = None
) -> Plugins:
    if layer is LoRALinear:
        layer = None
    if layer is not None:
        check_layer(layer)
    if objective is None or objective == "sft":
        objective = Objective()
    if not isinstance(objective, Objective):
        raise InputError(
            f"objective is {objective!r}. Give an instance of a subclass of minilora.Objective, "
            "as in objective=MyObjective()."
        )
    if optimizer is not None and (not callable(optimizer) or isinstance(optimizer, type)):
        raise InputError(
            f"optimizer is {optimizer!r}. Give a name, or a function that takes "
            "(named_parameters, lr) and returns the optimiser."
        )
    if family is not None and not callable(family):
        raise InputError(f"family is {family!r}. Give a class that takes config.json as a dict.")
    return Plugins(layer, objective, optimizer, family)


def check_layer(layer: Any) -> None:
    if not (isinstance(layer, type) and issubclass(layer, LoRALinear)):
        raise InputError(f"layer is {layer!r}. Give a subclass of minilora.LoRALinear itself.")
    taken = sorted(KNOWN.intersection(stated_settings(layer) or ()))
    if taken:
        raise InputError(
            f"{layer.__name__}.peft_settings has {taken[0]}, which minilora works out from the "
            "layer itself. Remove it."
        )
