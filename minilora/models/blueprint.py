"""A LoRA layer that is yet to be built.

A custom layer may read its base's weights as it is built, and those come last, after all else has
been checked. Until then the skeleton holds a stand-in with no values, which is enough to plan with.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from minilora.core.adapt import (
    has_hook,
    own_state,
    replace_weight,
    run_hook,
    subtract_start,
    wrap,
)
from minilora.core.lora import LoRALinear, dense_weight
from minilora.errors import InputError
from minilora.system.messages import note

SAME_LAYER = "Use the model and the layer that it was trained with."


@dataclass(frozen=True)
class Blueprint:
    layer: type[LoRALinear]
    rank: int
    alpha: float
    dropout: float
    # The rest is for a layer that an adapter brings.
    saved: dict[str, Tensor] | None = None  # its tensors, under their names in the layer
    from_peft: bool = False  # If so, its alpha is final, and it fits the weight as that is stored.
    complete: bool = True  # If not, `saved` is plain LoRA, and the layer's extras start afresh.
    start: tuple[Tensor, Tensor] | None = None  # the A and B that were taken out of the weight

    def stand_in(self, base: nn.Module) -> LoRALinear:
        with next(base.parameters()).device:  # It is meta, unless an adapter brought this base.
            return wrap(base, self.layer, self.rank, self.alpha, self.dropout)

    def build(self, path: str, base: Any, unquantised: Tensor | None) -> LoRALinear:
        """`base` holds its weight now. `unquantised` is that weight as the checkpoint has it."""
        lora = wrap(base, self.layer, self.rank, self.alpha, self.dropout)
        if self.from_peft:
            lora.alpha = self.alpha
        runs_hook = has_hook(self.layer) and not self.from_peft
        if runs_hook or self.start:
            device = next(base.parameters()).device
            original = dense_weight(base) if unquantised is None else unquantised
            original = original.to(device, torch.float32)
            weight = run_hook(lora, original) if runs_hook else None
            if self.start:
                a, b = (matrix.to(original) for matrix in self.start)
                weight = subtract_start(lora, original, a, b)
            replace_weight(lora, weight)
        if self.saved is not None:
            self.check_fit(path, lora)
            lora.load_state_dict(self.saved, strict=False)
        return lora

    def check_fit(self, path: str, lora: LoRALinear) -> None:
        if self.saved is None:
            return
        needed = own_state(lora)
        where = f"{type(lora).__name__} at {path}"
        surplus = sorted(self.saved.keys() - needed.keys())
        if surplus:
            raise InputError(
                f"The adapter has an unexpected {surplus[0]} for {where}. {SAME_LAYER}"
            )
        for name, tensor in needed.items():
            if name not in self.saved:
                if self.complete:
                    raise InputError(f"The adapter is missing {name} for {where}. {SAME_LAYER}")
            elif self.saved[name].shape != tensor.shape:
                raise InputError(
                    f"The adapter's {name} is {list(self.saved[name].shape)}, and {where} needs "
                    f"{list(tensor.shape)}. {SAME_LAYER}"
                )


def place_stand_ins(model: nn.Module, blueprints: dict[str, Blueprint]) -> None:
    failure = None
    for path, blueprint in blueprints.items():
        base = model.get_submodule(path)
        try:
            stand_in = blueprint.stand_in(base)
        except (RuntimeError, TypeError) as error:
            # Its constructor may need real values, as .item() does. A real fault recurs in build().
            failure = f"{blueprint.layer.__name__} cannot be built without weights ({error})"
            plain = Blueprint(LoRALinear, blueprint.rank, blueprint.alpha, blueprint.dropout)
            stand_in = plain.stand_in(base)
        else:
            blueprint.check_fit(path, stand_in)
        model.set_submodule(path, stand_in)
    if failure:
        note(f"{failure.splitlines()[0]}, so it is planned as plain LoRA.")
