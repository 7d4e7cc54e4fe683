"""A small, fast LoRA and QLoRA trainer in plain PyTorch. See docs/python.md for these names."""

# ruff: noqa: F403, F405
from typing import TYPE_CHECKING, Any

__all__ = [
    "Example",
    "InputError",
    "LoRALinear",
    "add_lora",
    "load",
    "lora_disabled",
    "make_batch",
    "token_losses",
]

if TYPE_CHECKING:
    from minilora.api import *


def __getattr__(name: str) -> Any:
    """Torch is imported on first use, so that --help answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'minilora' has no attribute {name!r}")
    from minilora import api

    return getattr(api, name)
