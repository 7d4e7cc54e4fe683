"""Reading an adapter into a skeleton. Each of its tensors must find its place, and none be left."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from minilora.core.adapt import check_names
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.formats.peft.config import (
    KNOWN,
    OWN_TYPE,
    PREFIX,
    TOKEN_ROWS,
    VARIANTS,
    read_adapter_config,
    saved_whole,
    selected_paths,
    stated_settings,
)
from minilora.formats.peft.layer_choice import choose_layer
from minilora.formats.peft.patterns import BadPattern, first_matches
from minilora.models.blueprint import Blueprint
from minilora.models.decoder import Decoder, unwrapped
from minilora.models.load import resize, untie
from minilora.models.tokens import TrainedTokens
from minilora.models.weights import Weights
from minilora.system.disk import Json
from minilora.system.messages import note

Tensors = dict[str, Tensor]  # Each is taken out as it finds its place.


@dataclass(frozen=True)
class Adapter:
    blueprints: dict[str, Blueprint]
    replaced: frozenset[str] = frozenset()  # the modules whose weights it brings
    fingerprints: dict[str, str] | None = None


def load_adapter(
    model: Decoder,
    folder: Path,
    *,
    layer: type[LoRALinear] | None,
    training: bool,
    dropout: float,
    tokenizer_size: int | None,
    start_subtracted: bool,
) -> Adapter:
    """Whole modules and tokens' rows go into `model` now. LoRA layers come back as blueprints.

    `tokenizer_size` is None if the tokenizer is the base's own.
    """
    config = read_adapter_config(folder)
    layer, complete = choose_layer(folder, config, layer, training)
    known = KNOWN | VARIANTS | set(stated_settings(layer) or ())
    unknown = [key for key in config if config[key] and key not in known]
    if unknown:
        note(f"{folder}: the settings {', '.join(unknown)} are unknown here, and are not used.")
    weights = open_weights(folder)
    keys = keys_by_name(weights)
    tensors = {name.replace(".token_adapter.w", ".w"): weights[key] for name, key in keys.items()}
    for path in (model.EMBEDDING, "lm_head"):
        rows = len(tensors.get(f"{path}.weight", ()))
        if 0 < rows < (tokenizer_size or 0):
            raise InputError(
                f"The adapter in {folder} holds a whole {path} of {rows:,} rows, so it has no "
                f"place for {tokenizer_size:,} tokens. To add any, merge it, and give the result "
                "as --model."
            )
    try:
        check_values(config, tensors)
        replaced = replace_modules(model, config, tensors, tokenizer_size)
        blueprints = {}
        paths = adapted_paths(model, config)
        ranks = for_each_path(config, "r", "rank_pattern", paths)
        alphas = for_each_path(config, "lora_alpha", "alpha_pattern", paths)
        for path in paths:
            rank = int(ranks[path])
            alpha = alphas[path]
            if config.get("use_rslora"):
                alpha *= rank**0.5  # Its scale is alpha / sqrt(rank), and ours is alpha / rank.
            blueprint = Blueprint(layer, rank, alpha, dropout, complete=complete)
            if config["peft_type"] == OWN_TYPE:
                blueprints[path] = with_own_tensors(blueprint, path, tensors)
            else:
                linear = model.get_submodule(path)
                blueprint = with_peft_tensors(blueprint, path, tensors, linear)
                blueprints[path] = split_off_start(blueprint) if start_subtracted else blueprint
        attach_tokens(model, config, tensors)
        if tensors:
            raise InputError(f"it has {len(tensors)} unexpected tensors, such as {min(tensors)}")
    except BadPattern as error:
        raise InputError(f"{folder / 'adapter_config.json'}: {error}") from None
    except InputError as error:
        raise InputError(
            f"The adapter in {folder} does not fit this model: {error}. Give the --model (and "
            "--tokenizer) that it was trained with."
        ) from None
    return Adapter(blueprints, replaced, fingerprints(config, replaced, weights, keys))


def open_weights(folder: Path) -> Weights:
    candidates = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    file = next((file for file in candidates if file.is_file()), None)
    if file is None:
        raise InputError(f"{folder} has no adapter_model.safetensors. Copy the whole adapter.")
    weights = Weights([file])
    for key in weights.where:
        if not key.startswith(PREFIX):
            raise InputError(f"{file}: {key} does not start with {PREFIX} Save it with PEFT.")
        if "lora_embedding" in key:
            raise InputError(
                f"{folder}: LoRA on the embedding is not supported. Merge it with PEFT."
            )
    return weights


def keys_by_name(weights: Weights) -> dict[str, str]:
    """Each tensor's name in the model, and its stored key.

    After a resize, PEFT stores a table in modules_to_save three times: under its own name, again as
    `modules_to_save`, and as it was before training as `original_module`, which is never used.
    """
    keys: dict[str, str] = {}
    for key in weights.where:
        name = key.removeprefix(PREFIX).replace(".base_layer", "")
        if ".modules_to_save." in name:
            keys.setdefault(name.replace(".modules_to_save.", "."), key)
        elif ".original_module." not in name:
            keys[name] = key
    return keys


def check_values(config: Json, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{name} holds NaN or infinity")
    if config.get("use_dora") and not any("magnitude" in name for name in tensors):
        raise InputError("it has use_dora = True, but no lora_magnitude_vector")


def pop_tensor(tensors: Tensors, name: str, *shape: int) -> Tensor:
    if name not in tensors:
        raise InputError(f"it is missing {name}")
    tensor = tensors.pop(name)
    if tensor.shape != shape:
        raise InputError(f"{name} is {list(tensor.shape)}, and the model needs {list(shape)}")
    return tensor


def pop_layer(tensors: Tensors, path: str) -> Tensors:
    """All that is left under `path`, by its name inside that layer."""
    names = [name for name in tensors if name.startswith(f"{path}.")]
    return {name.removeprefix(f"{path}."): tensors.pop(name) for name in names}


def replace_modules(
    model: Decoder, config: Json, tensors: Tensors, tokenizer_size: int | None
) -> frozenset[str]:
    """modules_to_save, and the frozen embedding and head that PEFT adds after a resize."""
    table_paths = [path for path in (model.EMBEDDING, "lm_head") if f"{path}.weight" in tensors]
    tables = [tensors[f"{path}.weight"] for path in table_paths]
    vocab = len(tables[0]) if tables else model.vocab
    if vocab != model.vocab:
        if tokenizer_size is None:
            raise InputError(f"its vocabulary has {vocab} rows, and the model's {model.vocab}")
        resize(model, vocab)
    stays_tied = config.get("ensure_weight_tying") and len(tables) == 2 and torch.equal(*tables)
    if model.tied and not stays_tied and any(saved_whole(config, path) for path in table_paths):
        untie(model)  # PEFT trained a copy of one of them, or of each.

    replaced = set()
    for name, param in model.named_parameters(remove_duplicate=False):
        path = name.rpartition(".")[0]
        if saved_whole(config, path) or path in table_paths:
            trains = saved_whole(config, path) or param.requires_grad
            value = pop_tensor(tensors, name, *param.shape)
            torch.utils.swap_tensors(param, nn.Parameter(value, trains))
            replaced.add(path)
    return frozenset(replaced)


def adapted_paths(model: Decoder, config: Json) -> list[str]:
    paths = selected_paths(model, config)
    if not paths:
        raise InputError(f"its targets {config.get('target_modules')} match no linear")
    return paths


def for_each_path(config: Json, name: str, exceptions: str, paths: list[str]) -> dict[str, float]:
    """A setting, but for the paths that end in a pattern among its `exceptions`."""
    table = config.get(exceptions, {})
    matched = first_matches(exceptions, list(table), paths, form=r"(.*\.)?({})")
    return {path: table[matched[path]] if path in matched else config[name] for path in paths}


def with_peft_tensors(
    blueprint: Blueprint, path: str, tensors: Tensors, linear: nn.Module
) -> Blueprint:
    out_features, in_features = linear.get_parameter("weight").shape
    a = pop_tensor(tensors, f"{path}.lora_A.weight", blueprint.rank, in_features)
    b = pop_tensor(tensors, f"{path}.lora_B.weight", out_features, blueprint.rank)
    saved = {"lora_A": a, "lora_B": b} | pop_layer(tensors, path)
    return replace(blueprint, saved=saved, from_peft=True)


def split_off_start(blueprint: Blueprint) -> Blueprint:
    """This undoes save.join_start(), so that the weight that is quantised is the trained one's."""
    saved = dict(blueprint.saved or {})
    if blueprint.rank % 2:
        raise InputError("its minilora.json has start_subtracted, which needs an even rank")
    saved["lora_A"], start_a = saved["lora_A"].chunk(2, dim=0)
    saved["lora_B"], minus_start_b = saved["lora_B"].chunk(2, dim=1)
    return replace(
        blueprint,
        rank=blueprint.rank // 2,
        alpha=blueprint.alpha / 2,
        saved=saved,
        start=(start_a, -minus_start_b),
    )


def with_own_tensors(blueprint: Blueprint, path: str, tensors: Tensors) -> Blueprint:
    saved = pop_layer(tensors, path)
    start = None
    if "start_A" in saved and "start_B" in saved:
        start = (saved.pop("start_A"), saved.pop("start_B"))
    return replace(blueprint, saved=saved, start=start)


def attach_tokens(model: Decoder, config: Json, tensors: Tensors) -> None:
    indices = config.get("trainable_token_indices") or {}
    if not isinstance(indices, dict):
        indices = {model.EMBEDDING: indices}
    for name, ids in indices.items():
        check_names([model.EMBEDDING, "lm_head"], [name], "trainable_token_indices")
        path = "lm_head" if name == "lm_head" else model.EMBEDDING
        if max(ids) >= model.vocab:
            raise InputError(f"its vocabulary has {max(ids) + 1} rows, the model's {model.vocab}")
        if path == "lm_head" and model.tied and path + TOKEN_ROWS not in tensors:
            continue
        table = model.get_submodule(path)
        rows = pop_tensor(tensors, path + TOKEN_ROWS, len(ids), unwrapped(table).weight.shape[1])
        sorted_rows = nn.Parameter(rows[torch.tensor(ids).argsort()])
        model.set_submodule(path, TrainedTokens(table, sorted(ids), sorted_rows))

    embedding = model.embedding
    has_lora = "lm_head" in selected_paths(model, config)
    head_is_plain = not has_lora and not isinstance(model.lm_head, TrainedTokens)
    if model.tied and isinstance(embedding, TrainedTokens) and head_is_plain:
        model.lm_head = TrainedTokens(model.lm_head, embedding.token_ids, embedding.rows)


def fingerprints(
    config: Json, replaced: frozenset[str], weights: Weights, keys: dict[str, str]
) -> dict[str, str]:
    """One of the `whole` adapter, and one of what stays `fixed`: its settings and frozen tables.

    `keys` maps each name in the model to its stored key. Where the base lies is part of neither.
    """
    settings = {key: config[key] for key in config.keys() - {"base_model_name_or_path", "revision"}}
    text = json.dumps(settings, sort_keys=True)
    frozen_tables = tuple(f"{path}." for path in replaced if not saved_whole(config, path))
    fixed = {}
    for name, key in keys.items():
        if name.startswith(frozen_tables) and ".lora_" not in name and TOKEN_ROWS not in name:
            fixed[name] = key

    def fingerprint(chosen: dict[str, str]) -> str:
        return hashlib.sha256((text + weights.fingerprint(chosen)).encode()).hexdigest()

    return {"whole": fingerprint(keys), "fixed": fingerprint(fixed)}
