"""An adapter as PEFT stores it: adapter_config.json, and each layer's A and B under its path."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import mode
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import RunFailed
from .adapt import ends_in, layer_number, linear_paths, lora_layers, own_state
from .lora import LoRALinear

PREFIX = "base_model.model."  # of every tensor's name

# What is stored of a layer: its rank, its alpha, and its tensors by their names inside it.
StoredLayer = tuple[int, float, dict[str, Tensor]]


def peft_form(layer: LoRALinear) -> StoredLayer:
    tensors = own_state(layer)
    if any(name.startswith("base.") for name in tensors):
        raise RunFailed("PEFT cannot store a linear that is both adapted and unfrozen. Merge it.")
    for name in ("lora_A", "lora_B"):
        tensors[f"{name}.weight"] = tensors.pop(name)
    return len(layer.lora_A), layer.alpha, tensors


def peft_path(model: nn.Module, path: str) -> str:
    """Under any other path than its own model's, PEFT would warn, and answer as the base does."""
    return re.sub(r"^model\.", getattr(model, "peft_root", "model."), path)


def save_adapter(
    model: nn.Module,
    folder: Path,
    settings: dict[str, Any],
    others: dict[str, Tensor] | None = None,
    form: Callable[[LoRALinear], StoredLayer] = peft_form,
) -> None:
    """`settings` go into the config too, and name the base. `others` are tensors outside LoRA."""
    layers = lora_layers(model)
    stored = {peft_path(model, path): form(layer) for path, layer in layers.items()}
    tensors = dict(others or {})
    for path, (_, _, of_layer) in stored.items():
        tensors |= {f"{path}.{name}": tensor for name, tensor in of_layer.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise RunFailed("The weights are no longer finite, so they are not saved. Lower --lr.")

    rank, alpha = mode(entry[:2] for entry in stored.values())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(layer.dropout for layer in layers.values()),
        **targets_of(model, list(stored)),
        **settings,
    }
    for path, (own_rank, own_alpha, _) in stored.items():
        if own_rank != rank:
            config.setdefault("rank_pattern", {})[path] = own_rank
        if own_alpha != alpha:
            config.setdefault("alpha_pattern", {})[path] = own_alpha

    folder.mkdir(parents=True, exist_ok=True)
    config_file = folder / "adapter_config.json"
    config_file.write_text(json.dumps(config, indent=2) + "\n", newline="")
    # Tensors that share their memory, as a tied head and embedding do, cannot be saved as they are.
    copies = {}
    for name, tensor in tensors.items():
        copies[PREFIX + name] = tensor.detach().to("cpu", copy=True).contiguous()
    weights_file = folder / "adapter_model.safetensors"
    save_file(copies, weights_file, metadata={"format": "pt"})
    shutil.copymode(config_file, weights_file)  # safetensors lets only the owner read its files.


def targets_of(model: nn.Module, paths: list[str]) -> dict[str, Any]:
    """The shortest settings that make PEFT adapt exactly these linears."""
    endings = sorted({path.rpartition(".")[2] for path in paths})
    named = [path for path in [*linear_paths(model), "lm_head"] if ends_in(path, endings)]
    if named == paths:
        return {"target_modules": endings}
    numbers: set[Any] = set(map(layer_number, paths)) - {None}
    if [path for path in named if layer_number(path) in numbers] == paths:
        return {"target_modules": endings, "layers_to_transform": sorted(numbers)}
    return {"target_modules": paths}
