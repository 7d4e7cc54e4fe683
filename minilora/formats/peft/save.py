"""Writing an adapter. The model itself says what trains, so none of it can be forgotten."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from minilora.core.adapt import layer_number, lora_layers, outer_modules, own_state
from minilora.core.lora import LoRALinear
from minilora.errors import RunFailed
from minilora.formats.peft.config import (
    OWN_TYPE,
    PREFIX,
    TOKEN_ROWS,
    selected_paths,
    stated_settings,
)
from minilora.models.decoder import Decoder
from minilora.models.tokens import TrainedTokens
from minilora.system.disk import Json, replacing, write_json


class StoredLayer(NamedTuple):
    rank: int
    alpha: float
    tensors: dict[str, Tensor]  # by their names inside the layer


def needs_its_class(layers: Collection[LoRALinear]) -> bool:
    """Whether these layers are saved in their own form, because PEFT would misread them."""
    unstated = any(stated_settings(type(layer)) is None for layer in layers)
    return unstated or any(hasattr(layer, "base_altered") for layer in layers)


def joins_start(layers: Collection[LoRALinear]) -> bool:
    return not needs_its_class(layers) and any(hasattr(layer, "start_A") for layer in layers)


def save_adapter(
    model: Decoder, folder: Path, base: str, revision: str | None, replaced: Collection[str]
) -> None:
    """`replaced` names the frozen modules that came from an earlier adapter, and travel on."""
    layers = lora_layers(model)
    if not layers:
        raise RunFailed("There is no adapter to save. Call add_lora first.")
    layer_class, *other_classes = {type(layer) for layer in layers.values()}
    if other_classes:
        raise RunFailed("An adapter holds one class of layer, and this has several. Merge it.")

    if needs_its_class(layers.values()):
        kind = {"peft_type": OWN_TYPE, "layer": layer_class.__name__}
        stored = {path: in_own_form(layer) for path, layer in layers.items()}
    else:
        kind = {"peft_type": "LORA", **layer_class.peft_settings}
        with_start = joins_start(layers.values())
        stored = {path: in_peft_form(layer, with_start) for path, layer in layers.items()}
    tensors, extras = other_weights(model, replaced)
    for path, layer in stored.items():
        tensors |= {f"{path}.{name}": tensor for name, tensor in layer.tensors.items()}
    copies = {}
    for name, tensor in tensors.items():
        copies[PREFIX + name] = tensor.detach().to("cpu", copy=True).contiguous()
    if not all(tensor.isfinite().all() for tensor in copies.values()):
        raise RunFailed("The weights are no longer finite, so they are not saved. Lower --lr.")

    sizes = Counter((layer.rank, layer.alpha) for layer in stored.values())
    (rank, alpha), _ = sizes.most_common(1)[0]
    config = {
        **kind,
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(layer.dropout for layer in layers.values()),
        **selection(model, list(layers)),
    }
    extras["rank_pattern"] = {path: s.rank for path, s in stored.items() if s.rank != rank}
    extras["alpha_pattern"] = {path: s.alpha for path, s in stored.items() if s.alpha != alpha}
    # These are written only when used, since an older PEFT warns of keys that it does not know.
    config |= {key: value for key, value in extras.items() if value}
    write_json(folder / "adapter_config.json", config)
    with replacing(folder / "adapter_model.safetensors") as aside:
        save_file(copies, aside, metadata={"format": "pt"})


def in_own_form(layer: Any) -> StoredLayer:
    tensors = own_state(layer)
    if hasattr(layer, "start_A"):
        tensors |= {"start_A": layer.start_A, "start_B": layer.start_B}
    rank, alpha = getattr(layer, "built_with", (layer.rank, layer.alpha))
    return StoredLayer(rank, alpha, tensors)


def in_peft_form(layer: LoRALinear, with_start: bool) -> StoredLayer:
    tensors = own_state(layer)
    if any(name.startswith("base.") for name in tensors):
        raise RunFailed("PEFT cannot store a linear that is both adapted and unfrozen. Merge it.")
    a = tensors.pop("lora_A")
    b = tensors.pop("lora_B")
    alpha = layer.alpha
    if with_start:
        a, b = join_start(layer, a, b)
        alpha *= 2  # The rank has doubled, and alpha / rank must stay the same.
    return StoredLayer(len(a), alpha, {"lora_A.weight": a, "lora_B.weight": b} | tensors)


def join_start(layer: LoRALinear, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """An A and a B of twice the rank, which are right for the original W.

    The layer computes (W - s B₀ A₀) + s B A, and that is W + s [B, -B₀] [A; A₀].
    """
    start_a = getattr(layer, "start_A", torch.zeros_like(a))
    start_b = getattr(layer, "start_B", torch.zeros_like(b))
    return torch.cat([a, start_a], dim=0), torch.cat([b, -start_b], dim=1)


def other_weights(model: Decoder, replaced: Collection[str]) -> tuple[dict[str, Tensor], Json]:
    """All but the LoRA layers' own tensors, and the settings that tell PEFT of them."""
    tensors: dict[str, Tensor] = {}
    whole = set()
    token_ids = {}
    for path, module in outer_modules(model):
        if isinstance(module, LoRALinear):
            if path in replaced:
                tensors[f"{path}.base_layer.weight"] = module.base.weight
        elif isinstance(module, TrainedTokens):
            if path in replaced:
                weight = module.base.get_parameter("weight")
                tensors[f"{path}.token_adapter.base_layer.weight"] = weight
            # PEFT ties the head's rows to the embedding's by itself.
            if not any(module.rows is tensor for tensor in tensors.values()):
                tensors[path + TOKEN_ROWS] = module.rows
                token_ids[path] = module.token_ids
        else:
            for name, param in module.named_parameters(path, recurse=False):
                if param.requires_grad or path in replaced:
                    tensors[name] = param
                if param.requires_grad:
                    whole.add(path)
    settings = {
        "modules_to_save": sorted(whole),
        "ensure_weight_tying": model.tied and "lm_head" in whole,
        "trainable_token_indices": token_ids,
    }
    return tensors, settings


def selection(model: Decoder, paths: list[str]) -> Json:
    """The shortest settings that make PEFT adapt exactly these linears."""
    by_name = {"target_modules": sorted({path.rpartition(".")[2] for path in paths})}
    numbers = {layer_number(path) for path in paths}
    layers = sorted(number for number in numbers if number is not None)
    for settings in (by_name, by_name | {"layers_to_transform": layers}):
        if selected_paths(model, settings) == paths:
            return settings
    return {"target_modules": paths}
