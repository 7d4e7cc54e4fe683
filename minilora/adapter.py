"""Adapters in and out, in PEFT's format. What changes the maths is honoured or refused."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from minilora.disk import Json, read_json, replacing, write_json
from minilora.lora import LoRALinear, ends_in, linears, lora_layers, matching
from minilora.messages import InputError, RunFailed, note
from minilora.models.decoder import Decoder, bare
from minilora.models.load import resize, untie
from minilora.models.trainable import TrainedRows, trainable
from minilora.models.weights import Weights

PREFIX, ROWS = "base_model.model.", ".token_adapter.trainable_tokens_delta"
# fmt: off
REFUSED = {
    "use_dora", "bias", "lora_bias", "layer_replication", "target_parameters", "use_qalora",
    "alora_invocation_tokens", "use_bdlora", "arrow_config", "kasa_config", "velora_config",
    "monteclora_config", "megatron_config", "enable_lora",
}
KNOWN = {
    "peft_type", "r", "lora_alpha", "lora_dropout", "target_modules", "exclude_modules",
    "layers_to_transform", "layers_pattern", "use_rslora", "rank_pattern", "alpha_pattern",
    "modules_to_save", "trainable_token_indices", "ensure_weight_tying", "init_lora_weights",
    "base_model_name_or_path", "revision",
    # These do not change what a trained adapter computes on these models.
    "task_type", "auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "eva_config",
    "megatron_core", "qalora_group_size",
}
# fmt: on
SAFE_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others alter the base
ONLY = {"peft_type": ("LORA",), "init_lora_weights": SAFE_STARTS}


def adapter_config(folder: Path) -> Json:
    if not (path := folder / "adapter_config.json").is_file():
        hint = "A whole model goes after --model." if (folder / "config.json").exists() else ""
        raise InputError(f"{path} does not exist. {hint or 'Give the folder of a LoRA adapter.'}")
    c: Json = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "init_lora_weights": True}
    c |= {key: value for key, value in read_json(path).items() if value is not None}
    refused = [key for key in sorted(REFUSED) if c.get(key) and c[key] != "none"]
    refused += [key for key, allowed in ONLY.items() if c[key] not in allowed]
    if refused:
        raise InputError(
            f"{path}: {refused[0]} = {c[refused[0]]!r} is not supported. Merge this adapter with "
            "PEFT, and give the result as --model."
        )
    return c


def expected_layers(model: Decoder, c: Json) -> set[str]:
    """The linears that PEFT would adapt. A list holds path endings; a string is a regex."""

    def hit(names: str | list[str] | None, path: str) -> bool:
        if isinstance(names, str):
            return path != "lm_head" if names == "all-linear" else bool(re.fullmatch(names, path))
        return ends_in(path, names or ())

    targets = c.get("target_modules") or ["q_proj", "v_proj", "query_key_value"]
    only = c.get("layers_to_transform", [])
    layers = tuple(f"{model.LAYERS}.{n}." for n in ([only] if isinstance(only, int) else only))
    return {
        path
        for path in (*linears(model), "lm_head")
        if hit(targets, path) and (not layers or path.startswith(layers) or path in targets)
        if not hit(c.get("exclude_modules"), path) and not saved_whole(c, path)
    }


def saved_whole(c: Json, path: str) -> bool:
    return any(f".{name}." in f".{path}." for name in c.get("modules_to_save", ()))


def load_adapter(
    model: Decoder, folder: Path, dropout: float, tokens: int | None
) -> dict[str, str]:
    """Attach an adapter to a skeleton, and return its fingerprints.

    `tokens` is the tokenizer's size, if it is not the base's.
    """
    c = adapter_config(folder)
    if unknown := [key for key in c if c[key] and key not in KNOWN | REFUSED]:
        note(f"{folder}: the settings {', '.join(unknown)} are unknown here, and are not used.")
    files = [folder / f"adapter_model.{kind}" for kind in ("safetensors", "bin")]
    if not (files := [file for file in files if file.is_file()][:1]):
        raise InputError(f"{folder} has no adapter_model.safetensors. Copy the whole adapter.")
    weights = Weights(files)
    if stray := [key for key in weights.where if not key.startswith(PREFIX)]:
        raise InputError(f"{files[0]}: {stray[0]} does not start with {PREFIX} Save it with PEFT.")
    if any("lora_embedding" in key for key in weights.where):
        raise InputError(f"{folder}: LoRA on the embedding is not supported. Merge it with PEFT.")
    names = {key: key.removeprefix(PREFIX).replace(".base_layer", "") for key in weights.where}
    tensors = {name.replace(".token_adapter.w", ".w"): weights[key] for key, name in names.items()}
    try:
        replace_weights(model, c, tensors, tokens)
        attach_lora(model, c, tensors, dropout)
        attach_rows(model, c, tensors)
        if tensors:
            raise InputError(f"it has {len(tensors)} unexpected tensors, such as {min(tensors)}")
    except (InputError, re.error) as error:
        raise InputError(
            f"The adapter in {folder} does not fit this model: {error}. Give the --model (and "
            "--tokenizer) that it was trained with."
        ) from None
    return fingerprints(model, c, weights, names)


def fingerprints(
    model: Decoder, c: Json, weights: Weights, names: dict[str, str]
) -> dict[str, str]:
    """Of the `whole` adapter, and of what stays `fixed` in training: settings and frozen tables.

    `names` gives each stored key's name in the model. Where the base lies is part of neither.
    """
    settings = {key: c[key] for key in c.keys() - {"base_model_name_or_path", "revision"}}
    text = json.dumps(settings, sort_keys=True)
    frozen = tuple(f"{path}." for path in model.replaced if not saved_whole(c, path))
    whole = {name: key for key, name in names.items()}
    fixed = {name: key for name, key in whole.items() if name.startswith(frozen)}
    fixed = {name: key for name, key in fixed.items() if ".lora_" not in name and ROWS not in name}
    return {
        part: hashlib.sha256((text + weights.fingerprint(keys)).encode()).hexdigest()
        for part, keys in (("whole", whole), ("fixed", fixed))
    }


def take(tensors: dict[str, Tensor], name: str, *shape: int) -> Tensor:
    if name not in tensors:
        raise InputError(f"it is missing {name}")
    if (value := tensors.pop(name)).shape != shape:
        raise InputError(f"{name} is {list(value.shape)}, and the model needs {list(shape)}")
    if not value.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity")
    return value


def replace_weights(
    model: Decoder, c: Json, tensors: dict[str, Tensor], tokens: int | None
) -> None:
    """modules_to_save, and the frozen embedding and head that PEFT adds after a resize."""
    pair = [path for path in (model.EMBEDDING, "lm_head") if f"{path}.weight" in tensors]
    tables = [tensors[f"{path}.weight"] for path in pair]
    if tables and (rows := len(tables[0])) != model.vocab:
        if tokens is None or rows < tokens:
            raise InputError(f"its vocabulary has {rows} rows, and the model's {model.vocab}")
        resize(model, rows)
    as_one = c.get("ensure_weight_tying") and len(pair) == 2 and torch.equal(*tables)
    if model.tied and not as_one and any(saved_whole(c, path) for path in pair):
        untie(model)  # PEFT trained a copy of one, or of each
    for name, param in model.named_parameters(remove_duplicate=False):
        path = name.rpartition(".")[0]
        if saved_whole(c, path) or path in pair:
            trains = saved_whole(c, path) or param.requires_grad
            torch.utils.swap_tensors(param, nn.Parameter(take(tensors, name, *param.shape), trains))
            model.replaced.add(path)


def attach_lora(model: Decoder, c: Json, tensors: dict[str, Tensor], dropout: float) -> None:
    def setting(pattern: str, default: str, path: str) -> float:
        rules = c.get(pattern, {}).items()
        return next((v for key, v in rules if re.fullmatch(rf"(.*\.)?({key})", path)), c[default])

    if not (paths := expected_layers(model, c)):
        raise InputError(f"its targets {c.get('target_modules')} match no linear")
    for path in sorted(paths):
        rank = int(setting("rank_pattern", "r", path))
        alpha = setting("alpha_pattern", "lora_alpha", path)
        alpha *= rank**0.5 if c.get("use_rslora") else 1  # its scale is alpha / sqrt(rank)
        layer = LoRALinear(model.get_submodule(path), rank, alpha, dropout).train(model.training)
        for name, param in layer.named_parameters(recurse=False):
            param.data.copy_(take(tensors, f"{path}.{name}.weight", *param.shape))
        model.set_submodule(path, layer)


def attach_rows(model: Decoder, c: Json, tensors: dict[str, Tensor]) -> None:
    indices = c.get("trainable_token_indices") or {}
    for name, ids in indices.items() if isinstance(indices, dict) else [(model.EMBEDDING, indices)]:
        (path,) = matching([model.EMBEDDING, "lm_head"], [name], "trainable_token_indices")
        if max(ids) >= model.vocab:
            raise InputError(f"its vocabulary has {max(ids) + 1} rows, the model's {model.vocab}")
        if path == "lm_head" and model.tied and path + ROWS not in tensors:
            continue
        table = model.get_submodule(path)
        rows = take(tensors, path + ROWS, len(ids), bare(table).weight.shape[1])
        rows = nn.Parameter(rows[torch.tensor(ids).argsort()])
        model.set_submodule(path, TrainedRows(table, sorted(ids), rows))
    shared = model.embedding
    if model.tied and isinstance(shared, TrainedRows) and model.lm_head is bare(model.lm_head):
        model.lm_head = TrainedRows(model.lm_head, shared.token_ids, shared.rows)


def save_adapter(model: Decoder, folder: Path, base: str, revision: str | None = None) -> None:
    """Everything that trains. The model itself says what that is, so none can be forgotten."""
    layers, whole = lora_layers(model), set()
    tensors: dict[str, Tensor] = {}
    if not layers:
        raise RunFailed("There is no adapter to save. Call add_lora first.")
    if any(type(layer) is not LoRALinear for layer in layers.values()):
        raise RunFailed("PEFT would misread a custom layer as plain LoRA. Merge it instead.")
    rows, once = {}, trainable(model)
    for name, param in model.named_parameters(remove_duplicate=False):
        path, _, part = name.rpartition(".")
        if part in ("lora_A", "lora_B"):
            tensors[f"{name}.weight"] = param
        elif part == "rows" and name in once:  # PEFT ties the head's rows by itself
            tensors[path + ROWS], rows[path] = param, model.get_submodule(path).token_ids
        elif part != "rows" and param.requires_grad:
            tensors[name] = param
            whole.add(path)
        elif part == "weight" and (owner := path.removesuffix(".base")) in model.replaced:
            inner = ".base_layer" if owner in layers else ".token_adapter.base_layer"
            tensors[name if owner == path else f"{owner}{inner}.weight"] = param
    tensors = {PREFIX + name: t.detach().to("cpu", copy=True) for name, t in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise RunFailed("The weights are no longer finite, so they are not saved. Lower --lr.")
    (rank, alpha), _ = Counter((m.rank, m.alpha) for m in layers.values()).most_common(1)[0]
    short = sorted({path.rpartition(".")[2] for path in layers})
    exact = expected_layers(model, {"target_modules": short}) == set(layers)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": alpha,
        "lora_dropout": max(layer.dropout for layer in layers.values()),
        "target_modules": short if exact else list(layers),
    }
    extras = {  # written only when used, since an older PEFT warns of keys that it does not know
        "rank_pattern": {path: m.rank for path, m in layers.items() if m.rank != rank},
        "alpha_pattern": {path: m.alpha for path, m in layers.items() if m.alpha != alpha},
        "modules_to_save": sorted(whole),
        "ensure_weight_tying": model.tied and "lm_head" in whole,
        "trainable_token_indices": rows,
    }
    write_json(folder / "adapter_config.json", config | {k: v for k, v in extras.items() if v})
    with replacing(folder / "adapter_model.safetensors") as aside:
        save_file(tensors, aside, metadata={"format": "pt"})
