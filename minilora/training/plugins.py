"""The parts of a run that a researcher can replace, each by an argument."""

from dataclasses import dataclass, field
from typing import Any

from minilora.core.lora import LoRALinear
from minilora.data.dataset import Grouping
from minilora.errors import InputError
from minilora.formats.peft.config import KNOWN, stated_settings
from minilora.formats.record import plugin_name
from minilora.models.load import Family
from minilora.training.dpo import DPO
from minilora.training.metrics import Function
from minilora.training.objective import Objective
from minilora.training.optim import MakeOptimizer


@dataclass(frozen=True)
class Plugins:
    layer: type[LoRALinear] | None = None
    objective: Objective = field(default_factory=Objective)
    optimizer: MakeOptimizer | None = None
    family: Family | None = None
    metric: tuple[str | Function, ...] = ()  # functions, and any names that stand among them

    @property
    def has_objective(self) -> bool:
        return type(self.objective) is not Objective

    @property
    def grouping(self) -> Grouping:
        """The objective's own ways with a row, where it has them."""
        objective = self.objective
        has_rows = type(objective).rows is not Objective.rows
        skips = type(objective).reason_to_skip is not Objective.reason_to_skip
        return Grouping(
            rows=objective.rows if has_rows else None,
            reason_to_skip=objective.reason_to_skip if skips else None,
        )

    def names(self) -> dict[str, str]:
        """What a run cannot go on without. A built-in objective is a setting like any other."""
        is_built_in = type(self.objective) in (Objective, DPO)
        given = {
            "layer": self.layer,
            "objective": None if is_built_in else self.objective,
            "optimizer": self.optimizer,
            "family": self.family,
        }
        names = {kind: plugin_name(plugin) for kind, plugin in given.items() if plugin is not None}
        if self.metric:
            each = [
                entry if isinstance(entry, str) else plugin_name(entry) for entry in self.metric
            ]
            names["metric"] = ", ".join(each)
        return names


def check_plugins(
    layer: Any = None,
    objective: Any = None,
    optimizer: Any = None,
    family: Any = None,
    metric: Any = None,
) -> Plugins:
    if layer is LoRALinear:
        layer = None
    if layer is not None:
        check_layer(layer)
    if objective is None:
        objective = Objective()
    if not isinstance(objective, Objective):
        raise InputError(
            f"objective is {objective!r}. Give an instance of a subclass of minilora.Objective, "
            "as in objective=MyObjective(), or a name: sft or dpo."
        )
    if optimizer is not None and (not callable(optimizer) or isinstance(optimizer, type)):
        raise InputError(
            f"optimizer is {optimizer!r}. Give a name, or a function that takes "
            "(named_parameters, lr) and returns the optimiser."
        )
    if family is not None and not callable(family):
        raise InputError(f"family is {family!r}. Give a class that takes config.json as a dict.")
    return Plugins(layer, objective, optimizer, family, check_metrics(metric))


def check_metrics(metric: Any) -> tuple[str | Function, ...]:
    if metric is None:
        return ()
    entries = tuple(metric) if isinstance(metric, list | tuple) else (metric,)
    for entry in entries:
        if not isinstance(entry, str) and (not callable(entry) or isinstance(entry, type)):
            raise InputError(
                f"metric has {entry!r}. Give names, or functions that take (responses, references) "
                "and return a number."
            )
    return entries


def check_layer(layer: Any) -> None:
    if not (isinstance(layer, type) and issubclass(layer, LoRALinear)):
        raise InputError(f"layer is {layer!r}. Give a subclass of minilora.LoRALinear itself.")
    taken = sorted(KNOWN.intersection(stated_settings(layer) or ()))
    if taken:
        raise InputError(
            f"{layer.__name__}.peft_settings has {taken[0]}, which minilora works out from the "
            "layer itself. Remove it."
        )
