"""adapter_config.json: which of PEFT's settings we know, and which layers and linears they mean.

What changes the maths is either honoured or refused. An adapter may come from anyone, so nothing
that it names is ever imported, and its patterns get only so much time.
"""

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import regex
import torch
from torch import Tensor, nn

from minilora.core.adapt import ends_in, has_hook, layer_number
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.models.vision import is_inside
from minilora.system.disk import Json, read_json
from minilora.system.terminal import chose

# The peft_type of an adapter that only its own layer class can load. PEFT refuses it.
OWN_TYPE = "MINILORA_LAYER"

# fmt: off
# Each of these turns LoRA into another layer.
VARIANTS = {
    "use_dora", "bias", "lora_bias", "layer_replication", "target_parameters", "use_qalora",
    "alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config", "velora_config",
    "monteclora_config", "megatron_config", "enable_lora",
}
KNOWN = {
    "peft_type", "r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "use_rslora", "rank_pattern", "alpha_pattern",
    "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights",
    "base_model_name_or_path", "revision", "layer",
    # These do not change what a trained adapter computes on these models.
    "task_type", "auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "eva_config",
    "megatron_core", "qalora_group_size",
}
# fmt: on
ALLOWED = {
    "peft_type": ("LORA", OWN_TYPE),
    # The other starts change the base, and leave it to PEFT to change it again on loading.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}
DEFAULTS = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "init_lora_weights": True}
TYPES = {
    "r": (int, float),
    "lora_alpha": (int, float),
    "target_modules": (str, list),
    "exclude_modules": (str, list),
    "modules_to_save": (list,),
    "layers_to_transform": (int, list),
    "rank_pattern": (dict,),
    "alpha_pattern": (dict,),
    "trainable_token_indices": (list, dict),
}
LARGEST_PATTERN = 10_000  # its characters, and the product of its counts, as in a{100}
MAX_SECONDS = 2.0  # for all the patterns of one setting


def read_adapter_config(folder: Path) -> Json:
    path = folder / "adapter_config.json"
    if not path.is_file():
        raise InputError(
            f"{path} does not exist. Give the folder of a LoRA adapter. A whole model goes after "
            "--model."
        )
    stored = {key: value for key, value in read_json(path).items() if value is not None}
    config: Json = DEFAULTS | stored
    for key, value in config.items():
        if value not in ALLOWED.get(key, [value]):
            raise unsupported(folder, {key: value})
        if key in TYPES and type(value) not in TYPES[key]:
            raise InputError(
                f"{path}: {key} cannot be {repr(value)[:80]}. Fix or restore the file."
            )
    return config


def unsupported(folder: Path, settings: Json) -> InputError:
    return InputError(
        f"{folder / 'adapter_config.json'}: {settings} is not supported. Merge this adapter "
        "with PEFT, and give the result as --model."
    )


def variant_settings(config: Json) -> Json:
    """It is empty for plain LoRA."""
    switched_on = [key for key in sorted(VARIANTS) if config.get(key) and config[key] != "none"]
    return {key: config[key] for key in switched_on}


def stated_settings(layer: type[LoRALinear]) -> Json | None:
    """A class must state its peft_settings itself, since it may compute more than its parent."""
    return vars(layer).get("peft_settings")


class DoRALinear(LoRALinear):
    """Each row of the merged weight is scaled to a trained length (Liu et al., 2024).

    With it, an adapter with use_dora loads without the class that trained it.
    """

    peft_settings = {"use_dora": True}

    def __init__(self, base: Any, rank: int, alpha: float, dropout: float = 0.0) -> None:
        super().__init__(base, rank, alpha, dropout)
        self.lora_magnitude_vector = nn.Parameter(torch.empty(self.out_features))  # It is loaded.

    def gain(self, merged: Tensor) -> Tensor:  # [out_features]
        return self.lora_magnitude_vector / merged.detach().norm(dim=1)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain(super().dense())
        y = super().forward(x) * gain.to(x.dtype)
        if self.base.bias is None:
            return y
        return y + (self.base.bias * (1 - gain)).to(x.dtype)  # The bias is not to be scaled.

    def dense(self) -> Tensor:
        merged = super().dense()
        return merged * self.gain(merged)[:, None]


def choose_layer(
    folder: Path, config: Json, given: type[LoRALinear] | None, training: bool
) -> tuple[type[LoRALinear], bool]:
    """The class, and whether the adapter holds all of that class's tensors."""
    if config["peft_type"] == OWN_TYPE:
        needed = config.get("layer")
        if given is None or given.__name__ != needed:
            raise InputError(
                f"The adapter in {folder} needs the custom layer {needed!r} that trained it. Use "
                "the script that passes that class to minilora.main(layer=...), whose merge "
                "command writes a model that needs no class. In Python, give load(layer=...)."
            )
        return given, True

    variant = variant_settings(config)
    if given is not None and is_stored_as(given, config):
        return given, True
    if given is not None and training:
        if variant or has_hook(given):
            raise InputError(
                f"The adapter in {folder} was not trained as {given.__name__}, which cannot take "
                "it over. Merge it, and give the result as --model."
            )
        chose("layer", given.__name__, "A and B come from the adapter, and the rest starts afresh")
        return given, False

    for built_in in (LoRALinear, DoRALinear):
        if is_stored_as(built_in, config):
            if given is not None:
                chose("layer", built_in.__name__, f"as stored, so {given.__name__} is not used")
            return built_in, True
    raise unsupported(folder, variant)


def is_stored_as(layer: type[LoRALinear], config: Json) -> bool:
    stated = stated_settings(layer)
    if stated is None or variant_settings(stated) != variant_settings(config):
        return False
    return all(config.get(key) == value for key, value in stated.items())


def selected_paths(linears: list[str], config: Json) -> list[str]:
    """Those of the linears that PEFT would adapt."""
    targets = config.get("target_modules") or ["q_proj", "v_proj", "query_key_value"]
    layers = config.get("layers_to_transform", [])
    if isinstance(layers, int):
        layers = [layers]
    targeted = named_paths("target_modules", targets, linears)
    excluded = named_paths("exclude_modules", config.get("exclude_modules"), linears)
    paths = []
    for path in linears:
        # A whole path among the targets counts whichever layer it is in.
        in_layers = not layers or layer_number(path) in layers or path in targets
        left_out = path in excluded or saved_whole(config, path)
        if path in targeted and in_layers and not left_out:
            paths.append(path)
    return paths


def named_paths(setting: str, names: str | list[str] | None, paths: list[str]) -> set[str]:
    """A list holds the endings of paths, and a string is a regex."""
    if names == "all-linear":
        return set(paths) - {"lm_head"}
    if isinstance(names, str):
        return set(first_matches(setting, {names: True}, paths))
    return {path for path in paths if ends_in(path, names or ())}


def saved_whole(config: Json, path: str) -> bool:
    return is_inside(path, config.get("modules_to_save", ()))


def first_matches(setting: str, patterns: Json, paths: Sequence[str], form: str = "{}") -> Json:
    """For each path, the value of the first pattern that it matches when that is put in `form`."""
    found = {}
    deadline = time.process_time() + MAX_SECONDS
    for pattern, value in patterns.items():
        # A config may list a thousand plain paths. Few of ours can end as one of those does.
        ending = pattern.rpartition(".")[2] if re.fullmatch(r"[\w.]+", pattern) else ""
        counts = [int(digits[:9]) or 1 for digits in re.findall(r"\{\s*(\d+)", pattern)]
        try:
            if len(pattern) > LARGEST_PATTERN or math.prod(counts) > LARGEST_PATTERN:
                raise ValueError(f"its length and its repeats may each be {LARGEST_PATTERN:,}")
            compiled = regex.compile(form.format(pattern))
            for path in paths:
                if path not in found and path.endswith(ending):
                    seconds = max(deadline - time.process_time(), 0)
                    if compiled.fullmatch(path, timeout=seconds):
                        found[path] = value
        except (TimeoutError, regex.error, RecursionError, ValueError, KeyError) as error:
            raise ValueError(
                f"the pattern {pattern[:80]!r} in {setting} is no regular expression that can be "
                f"matched in {MAX_SECONDS:g} seconds ({error})"
            ) from None
    return found
