"""adapter_config.json: which of PEFT's settings we know, and which linears they select."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from minilora.core.adapt import ends_in, layer_number, linear_paths
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.formats.peft.patterns import first_matches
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
MAX_RANK = 2**16


def is_rank(value: Any) -> bool:
    return type(value) in (int, float) and 1 <= value <= MAX_RANK and value == int(value)


def is_alpha(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**31


def is_list(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)


def are_ids(value: Any) -> bool:
    return is_list(value, int) and len(set(value)) == len(value) > 0 and min(value) >= 0


def is_table(value: Any, check: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(check, value.values()))


NAMES = ("a pattern, or a list of names", lambda v: isinstance(v, str) or is_list(v, str))
# What each setting must be, in words and as a test.
KINDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "r": (f"a whole number from 1 to {MAX_RANK:,}", is_rank),
    "lora_alpha": ("a number", is_alpha),
    "target_modules": NAMES,
    "exclude_modules": NAMES,
    "modules_to_save": ("a list of names", lambda v: is_list(v, str)),
    "layers_to_transform": ("a number, or a list", lambda v: type(v) is int or is_list(v, int)),
    "rank_pattern": ("a table of ranks", lambda v: is_table(v, is_rank)),
    "alpha_pattern": ("a table of numbers", lambda v: is_table(v, is_alpha)),
    "trainable_token_indices": (
        "a list of different ids, or a table of such lists",
        lambda v: v == [] or are_ids(v) or is_table(v, are_ids),
    ),
}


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
    for key, (wanted, is_right) in KINDS.items():
        if key in config and not is_right(config[key]):
            raise InputError(
                f"{path}: {key} is {repr(config[key])[:80]}, but must be {wanted}. Fix or restore "
                "the file."
            )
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
    linears = [*linear_paths(model), "lm_head"]
    targeted = matching("target_modules", targets, linears)
    excluded = matching("exclude_modules", config.get("exclude_modules"), linears)
    paths = []
    for path in linears:
        # A whole path among the targets counts whichever layer it is in.
        in_layers = not layers or layer_number(path) in layers or path in targets
        left_out = path in excluded or saved_whole(config, path)
        if path in targeted and in_layers and not left_out:
            paths.append(path)
    return paths


def matching(setting: str, names: str | list[str] | None, paths: list[str]) -> set[str]:
    """A list holds the endings of paths, and a string is a regex."""
    if names == "all-linear":
        return set(paths) - {"lm_head"}
    if isinstance(names, str):
        return set(first_matches(setting, [names], paths))
    return {path for path in paths if ends_in(path, names or ())}


def saved_whole(config: Json, path: str) -> bool:
    return any(f".{name}." in f".{path}." for name in config.get("modules_to_save", ()))
