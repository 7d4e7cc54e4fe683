"""adapter_config.json: which of PEFT's settings we know, and which linears they select."""

import re
from pathlib import Path

from minilora.core.adapt import ends_in, layer_number, linear_paths
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.models.decoder import Decoder
from minilora.system.disk import Json, read_json

PREFIX = "base_model.model."  # of every tensor's name
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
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


def read_adapter_config(folder: Path) -> Json:
    path = folder / "adapter_config.json"
    if not path.is_file():
        remedy = "Give the folder of a LoRA adapter."
        if (folder / "config.json").exists():
            remedy = "A whole model goes after --model."
        raise InputError(f"{path} does not exist. {remedy}")
    stored = {key: value for key, value in read_json(path).items() if value is not None}
    config: Json = DEFAULTS | stored
    for key, allowed in ALLOWED.items():
        if config[key] not in allowed:
            raise unsupported(folder, key, config[key])
    return config


def unsupported(folder: Path, key: str, value: object) -> InputError:
    return InputError(
        f"{folder / 'adapter_config.json'}: {key} = {value!r} is not supported. Merge this adapter "
        "with PEFT, and give the result as --model."
    )


def variant_settings(config: Json) -> Json:
    """It is empty for plain LoRA."""
    switched_on = [key for key in sorted(VARIANTS) if config.get(key) and config[key] != "none"]
    return {key: config[key] for key in switched_on}


def stated_settings(layer: type[LoRALinear]) -> Json | None:
    """A class must state its peft_settings itself, since it may compute more than its parent."""
    return vars(layer).get("peft_settings")


def selected_paths(model: Decoder, config: Json) -> list[str]:
    """The linears that PEFT would adapt."""
    targets = config.get("target_modules") or ["q_proj", "v_proj", "query_key_value"]
    layers = config.get("layers_to_transform", [])
    if isinstance(layers, int):
        layers = [layers]
    paths = []
    for path in (*linear_paths(model), "lm_head"):
        # A whole path among the targets counts whichever layer it is in.
        in_layers = not layers or layer_number(path) in layers or path in targets
        left_out = matches(config.get("exclude_modules"), path) or saved_whole(config, path)
        if matches(targets, path) and in_layers and not left_out:
            paths.append(path)
    return paths


def matches(names: str | list[str] | None, path: str) -> bool:
    """A list holds the endings of paths, and a string is a regex."""
    if names == "all-linear":
        return path != "lm_head"
    if isinstance(names, str):
        return bool(re.fullmatch(names, path))
    return ends_in(path, names or ())


def saved_whole(config: Json, path: str) -> bool:
    return any(f".{name}." in f".{path}." for name in config.get("modules_to_save", ()))
