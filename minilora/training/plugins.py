# SHIM
# ruff: noqa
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


def as_before(plugins: Any) -> Any:
    return Plugins(**vars(plugins) | {"objective": plugins.objective or Objective()})
