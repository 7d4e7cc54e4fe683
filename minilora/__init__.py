"""A small, fast LoRA and QLoRA trainer in plain PyTorch. See docs/python.md for these names."""

import importlib
from typing import TYPE_CHECKING, Any

# Each public name, and the module that has it.
_HOMES = {
    "main": "cli",
    "load": "api",
    "train": "api",
    "LoRALinear": "core.lora",
    "add_lora": "core.adapt",
    "lora_disabled": "core.adapt",
    "Example": "core.batch",
    "make_batch": "core.batch",
    "token_losses": "core.loss",
    "token_logits": "core.loss",
    "map_logits": "core.loss",
    "Objective": "training.objective",
    "InputError": "errors",
    "RunFailed": "errors",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from minilora.api import load as load
    from minilora.api import train as train
    from minilora.cli import main as main
    from minilora.core.adapt import add_lora as add_lora
    from minilora.core.adapt import lora_disabled as lora_disabled
    from minilora.core.batch import Example as Example
    from minilora.core.batch import make_batch as make_batch
    from minilora.core.lora import LoRALinear as LoRALinear
    from minilora.core.loss import map_logits as map_logits
    from minilora.core.loss import token_logits as token_logits
    from minilora.core.loss import token_losses as token_losses
    from minilora.errors import InputError as InputError
    from minilora.errors import RunFailed as RunFailed
    from minilora.training.objective import Objective as Objective


def __getattr__(name: str) -> Any:
    """Torch is imported on first use, so that --help answers at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'minilora' has no attribute {name!r}")
    return getattr(importlib.import_module(f"minilora.{_HOMES[name]}"), name)
