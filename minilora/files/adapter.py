"""All that an adapter can hold beyond plain LoRA: whole modules, tokens' rows, and custom layers.

In reading, each tensor must find its place in the model, and none be left. In writing, the model
itself says what trains, so none of it can be forgotten.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from minilora.core.adapt import (
    adapt,
    check_names,
    linear_paths,
    lora_layers,
    original_weight,
    outer_modules,
    own_state,
    prepare_base,
    subtract_start,
)
from minilora.core.lora import LoRALinear
from minilora.core.peft import PREFIX, StoredLayer, peft_form, peft_path, save_adapter
from minilora.errors import InputError, RunFailed
from minilora.files.peft_config import (
    KNOWN,
    OWN_TYPE,
    VARIANTS,
    choose_layer,
    first_matches,
    read_adapter_config,
    saved_whole,
    selected_paths,
    stated_settings,
    variant_settings,
)
from minilora.models.config import checked
from minilora.models.decoder import Decoder, unwrapped
from minilora.models.load import resize
from minilora.models.stream import Weights
from minilora.models.tokens import TrainedTokens
from minilora.models.vision import is_inside, other_half, own_name
from minilora.system.disk import Json, sync, write_errors
from minilora.system.terminal import note

TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# In an adapter of a vision model, a layer's path starts with both of these, in either order.
NESTED_ROOT = r"(?<=base_model\.model\.)(?:model\.|language_model\.){2}"
OTHER_NAMES = "vLLM has other names for this model's layers, and quietly ignores the adapter."
NOT_PLAIN = (
    "llama.cpp and Ollama, and perhaps vLLM, take only plain LoRA as an adapter, and this has more."
)

Tensors = dict[str, Tensor]  # Each is taken out as it finds its place.


def load_adapter(
    model: Decoder,
    folder: Path,
    *,
    layer: type[LoRALinear] | None,
    training: bool,
    dropout: float,
    tokenizer_size: int | None,
    start_subtracted: bool,
) -> None:
    """Put an adapter into a skeleton. `tokenizer_size` is None for the base's own tokenizer."""
    config = read_adapter_config(folder)
    layer, complete = choose_layer(folder, config, layer, training)
    known = KNOWN | VARIANTS | set(stated_settings(layer) or ())
    unknown = [key for key in config if config[key] and key not in known]
    if unknown:
        note(f"{folder}: the settings {', '.join(unknown)} are unknown here, and are not used.")
    weights, keys = open_weights(folder)
    tensors = {name.replace(".token_adapter.w", ".w"): weights[key] for name, key in keys.items()}
    try:
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
        replace_modules(model, config, tensors, tokenizer_size)
        for path, (rank, alpha) in layer_sizes(model, config, keys.values()).items():
            saved = pop_layer(tensors, path)
            is_pefts = config["peft_type"] != OWN_TYPE
            if is_pefts and start_subtracted:
                split_off_start(saved)
                rank, alpha = rank // 2, alpha / 2
            finish = partial(restore, path, saved, alpha if is_pefts else None, complete)
            stand_in = adapt(model.get_submodule(path), layer, rank, alpha, dropout, finish)
            if type(stand_in) is layer:  # So a misfit is refused before the base is downloaded.
                check_fit(path, saved, stand_in, complete)
            model.set_submodule(path, stand_in)
        attach_tokens(model, config, tensors)
        if tensors:
            raise InputError(f"it has {len(tensors)} unexpected tensors, such as {min(tensors)}")
    except InputError as error:
        raise InputError(
            f"The adapter in {folder} does not fit this model: {error}. Give the --model, "
            "--tokenizer and layer that it was trained with."
        ) from None
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        raise InputError(
            f"{folder / 'adapter_config.json'} has a bad value: {error}. Fix or restore the file."
        ) from None


def open_weights(folder: Path) -> tuple[Weights, dict[str, str]]:
    """The adapter's file, and the stored key of each tensor by its name in the model."""
    files = [folder / "adapter_model.safetensors", folder / "adapter_model.bin"]
    weights = Weights([file for file in files if file.is_file()][:1])
    if not weights.where:
        raise InputError(f"{folder} has no adapter_model.safetensors. Copy the whole adapter.")
    # Targets such as q_proj match in a vision tower too, where training on text leaves B at zero.
    others = other_half(weights.where)
    if any(weights[key].any() for key in others if "lora_A" not in key):
        raise InputError(f"{folder} changes the model's vision half too. Merge it with PEFT.")
    keys: dict[str, str] = {}
    for key in sorted(weights.where.keys() - others):
        if "lora_embedding" in key:
            raise InputError(
                f"{folder}: LoRA on the embedding is not supported. Merge it with PEFT."
            )
        name = own_name(key).removeprefix(PREFIX).replace(".base_layer", "")
        # After a resize, PEFT stores a table in modules_to_save three times: under its own name,
        # again as `modules_to_save`, and as it was before training as `original_module`.
        if ".modules_to_save." in name:
            keys.setdefault(name.replace(".modules_to_save.", "."), key)
        elif ".original_module." not in name:
            keys[name] = key
    return weights, keys


def pop_tensor(tensors: Tensors, name: str, *shape: int) -> Tensor:
    if name not in tensors:
        raise InputError(f"it is missing {name}")
    tensor = tensors.pop(name)
    if tensor.shape != shape:
        raise InputError(f"{name} is {list(tensor.shape)}, and the model needs {list(shape)}")
    return tensor


def pop_layer(tensors: Tensors, path: str) -> Tensors:
    """All that is left under `path`, by the names that it has inside our layer."""
    found = {}
    for name in [name for name in tensors if name.startswith(f"{path}.")]:
        inside = name.removeprefix(f"{path}.")
        found[re.sub(r"^(lora_[AB])\.weight$", r"\1", inside)] = tensors.pop(name)
    return found


def replace_modules(
    model: Decoder, config: Json, tensors: Tensors, tokenizer_size: int | None
) -> None:
    """modules_to_save, and the frozen embedding and head that PEFT adds after a resize."""
    table_paths = [path for path in (model.EMBEDDING, "lm_head") if f"{path}.weight" in tensors]
    tables = [tensors[f"{path}.weight"] for path in table_paths]
    vocab = len(tables[0]) if tables else model.vocab
    if vocab < (tokenizer_size or 0):
        raise InputError(
            "it holds a whole lm_head or embedding, which has no place for new tokens. To add any, "
            "merge it, and give the result as --model"
        )
    if vocab != model.vocab:
        if tokenizer_size is None:
            raise InputError(f"its vocabulary has {vocab} rows, and the model's {model.vocab}")
        resize(model, vocab)
    stays_tied = config.get("ensure_weight_tying") and len(tables) == 2 and torch.equal(*tables)
    if model.tied and not stays_tied and any(saved_whole(config, path) for path in table_paths):
        model.untie()  # PEFT trained a copy of one of them, or of each.

    for name, param in model.named_parameters(remove_duplicate=False):
        path = name.rpartition(".")[0]
        if saved_whole(config, path) or path in table_paths:
            trains = saved_whole(config, path) or param.requires_grad
            value = pop_tensor(tensors, name, *param.shape)
            torch.utils.swap_tensors(param, nn.Parameter(value, trains))
            # The base lacks these weights, so they are saved again even if they do not train.
            model.get_submodule(path).from_adapter = True  # type: ignore[assignment]


def layer_sizes(model: Decoder, config: Json, keys: Iterable[str]) -> dict[str, tuple[int, float]]:
    """The rank and the alpha of each adapted linear."""
    # The config's patterns are for paths that start as the `keys` do.
    nested = re.search(NESTED_ROOT, " ".join(keys))
    root = nested[0] if nested else "model."
    linears = [path.replace("model.", root, 1) for path in linear_paths(model)]
    paths = selected_paths([*linears, "lm_head"], config)
    if not paths:
        raise InputError(f"its targets {config.get('target_modules')} match no linear")
    ending = r"(.*\.)?({})"
    ranks = first_matches("rank_pattern", config.get("rank_pattern", {}), paths, ending)
    alphas = first_matches("alpha_pattern", config.get("alpha_pattern", {}), paths, ending)
    sizes = {}
    for path in paths:
        rank = checked("r", ranks.get(path, config["r"]), int)
        alpha: Any = alphas.get(path, config["lora_alpha"])
        checked("lora_alpha", abs(alpha), float)
        # rsLoRA's scale is alpha / sqrt(rank), and ours is alpha / rank.
        sizes[own_name(path)] = (rank, alpha * rank**0.5 if config.get("use_rslora") else alpha)
    return sizes


def check_fit(path: str, saved: Tensors, lora: LoRALinear, complete: bool) -> None:
    """Unless the adapter is `complete`, it is plain LoRA, and the layer's extras start afresh."""
    found = {name: list(saved[name].shape) for name in saved.keys() - {"start_A", "start_B"}}
    needed = {name: list(tensor.shape) for name, tensor in own_state(lora).items()}
    for name in sorted({*found, *(needed if complete else ("lora_A", "lora_B"))}):
        if found.get(name) != needed.get(name):
            raise InputError(
                f"the adapter's {path}.{name} is {found.get(name, 'missing')}, and for "
                f"{type(lora).__name__} it must be {needed.get(name, 'absent')}"
            )


def restore(
    path: str,
    saved: Tensors,
    pefts_alpha: float | None,
    complete: bool,
    lora: LoRALinear,
    unquantised: Tensor | None,
) -> None:
    """Give a layer its saved tensors, once its base has its weight."""
    check_fit(path, saved, lora, complete)
    original = original_weight(lora, unquantised) if "start_A" in saved else None
    if pefts_alpha is None:
        prepare_base(lora, unquantised)
    else:  # In PEFT's form the alpha is final, and the adapter fits the weight as that is stored.
        lora.alpha = pefts_alpha
    if original is not None:
        subtract_start(lora, original, saved["start_A"].to(original), saved["start_B"].to(original))
    lora.load_state_dict(saved, strict=False)


def attach_tokens(model: Decoder, config: Json, tensors: Tensors) -> None:
    indices = config.get("trainable_token_indices") or {}
    if not isinstance(indices, dict):
        indices = {model.EMBEDDING: indices}
    for name, ids in indices.items():
        check_names([model.EMBEDDING, "lm_head"], [own_name(name)], "trainable_token_indices")
        path = "lm_head" if name.endswith("lm_head") else model.EMBEDDING
        if len(set(ids).intersection(range(model.vocab))) < len(ids):
            raise InputError(f"its tokens are not different ids in a vocabulary of {model.vocab}")
        if path == "lm_head" and model.tied and path + TOKEN_ROWS not in tensors:
            continue
        table = model.get_submodule(path)
        rows = pop_tensor(tensors, path + TOKEN_ROWS, len(ids), unwrapped(table).weight.shape[1])
        sorted_rows = nn.Parameter(rows[torch.tensor(ids).argsort()])
        model.set_submodule(path, TrainedTokens(table, sorted(map(int, ids)), sorted_rows))

    embedding = model.embedding
    head_is_plain = not isinstance(model.lm_head, LoRALinear | TrainedTokens)
    if model.tied and isinstance(embedding, TrainedTokens) and head_is_plain:
        model.lm_head = TrainedTokens(model.lm_head, embedding.token_ids, embedding.rows)


def adapter_fingerprints(folder: Path, embedding: str) -> dict[str, str]:
    """One of the `whole` adapter, and one of what stays `fixed`: its settings and frozen tables.

    Where the base lies is part of neither.
    """
    config = read_adapter_config(folder)
    weights, keys = open_weights(folder)
    settings = {key: config[key] for key in config.keys() - {"base_model_name_or_path", "revision"}}
    text = json.dumps(settings, sort_keys=True)
    frozen = tuple(f"{path}." for path in (embedding, "lm_head") if not saved_whole(config, path))
    fixed = {}
    for name, key in keys.items():
        if name.startswith(frozen) and ".lora_" not in name and TOKEN_ROWS not in name:
            fixed[name] = key

    def fingerprint(chosen: dict[str, str]) -> str:
        return hashlib.sha256((text + weights.fingerprint(chosen)).encode()).hexdigest()

    return {"whole": fingerprint(keys), "fixed": fingerprint(fixed)}


def write_adapter(folder: Path, model: Decoder, base: str, revision: str | None) -> None:
    layers = lora_layers(model).values()
    classes: set[Any] = set(map(type, layers))
    if len(classes) != 1:
        raise RunFailed(
            "An adapter holds one class of layer, and this model has no adapter or several. Call "
            "add_lora first, or merge it."
        )
    (layer_class,) = classes
    tensors, settings = other_weights(model)
    settings |= {"base_model_name_or_path": base, "revision": revision}
    if needs_its_class(layers):
        settings |= {"peft_type": OWN_TYPE, "layer": layer_class.__name__}
        form: Any = own_form
    else:
        settings |= layer_class.peft_settings
        form = joined_form if joins_start(layers) else peft_form
    with write_errors(folder):
        save_adapter(model, folder, settings, tensors, form)
        for file in folder.glob("adapter_*"):
            sync(file)


def needs_its_class(layers: Collection[LoRALinear]) -> bool:
    """Whether these layers are saved in their own form, because PEFT would misread them."""
    unstated = any(stated_settings(type(layer)) is None for layer in layers)
    return unstated or any(hasattr(layer, "base_altered") for layer in layers)


def joins_start(layers: Collection[LoRALinear]) -> bool:
    return not needs_its_class(layers) and any(hasattr(layer, "start_A") for layer in layers)


def own_form(layer: Any) -> StoredLayer:
    tensors = own_state(layer)
    if hasattr(layer, "start_A"):
        tensors |= {"start_A": layer.start_A, "start_B": layer.start_B}
    rank, alpha = getattr(layer, "built_with", (layer.rank, layer.alpha))
    return rank, alpha, tensors


def joined_form(layer: LoRALinear) -> StoredLayer:
    """An A and a B of twice the rank, which are right for the original W.

    The layer computes (W - s B₀ A₀) + s B A, and that is W + s [B, -B₀] [A; A₀].
    """
    rank, alpha, tensors = peft_form(layer)
    a = layer.lora_A
    b = layer.lora_B
    tensors["lora_A.weight"] = torch.cat([a, getattr(layer, "start_A", 0 * a)], dim=0)
    tensors["lora_B.weight"] = torch.cat([b, -getattr(layer, "start_B", 0 * b)], dim=1)
    return 2 * rank, 2 * alpha, tensors  # alpha / rank must stay the same.


def split_off_start(saved: Tensors) -> None:
    """This undoes joined_form(), so that the weight that is quantised is the trained one's."""
    saved["lora_A"], saved["start_A"] = saved["lora_A"].chunk(2, dim=0)
    saved["lora_B"], minus_start_b = saved["lora_B"].chunk(2, dim=1)
    saved["start_B"] = -minus_start_b


def other_weights(model: Decoder) -> tuple[Tensors, Json]:
    """All but the LoRA layers' own tensors, and the settings that tell PEFT of them."""
    tensors: Tensors = {}
    whole: set[str] = set()
    token_ids = {}
    for path, module in outer_modules(model):
        path = peft_path(model, path)
        inner = unwrapped(module)
        is_brought = hasattr(inner, "from_adapter")
        if isinstance(module, TrainedTokens):
            if is_brought:
                tensors[f"{path}.token_adapter.base_layer.weight"] = inner.weight
            # PEFT ties the head's rows to the embedding's by itself.
            if not any(module.rows is tensor for tensor in tensors.values()):
                tensors[path + TOKEN_ROWS] = module.rows
                token_ids[path] = module.token_ids
        elif isinstance(module, LoRALinear):
            if is_brought:
                tensors[f"{path}.base_layer.weight"] = inner.weight
        elif not path.endswith(".base"):
            for name, param in module.named_parameters(path, recurse=False):
                if param.requires_grad or is_brought:
                    tensors[name] = param
                if param.requires_grad and not is_inside(path, whole):
                    if not all(other.requires_grad for other in module.parameters()):
                        raise RunFailed(
                            f"PEFT cannot store {name} without all of {path}. Merge it."
                        )
                    whole.add(path)
    settings = {
        "modules_to_save": sorted(whole),
        "ensure_weight_tying": model.tied and "lm_head" in whole,
        "trainable_token_indices": token_ids,
    }
    # These are written only when used, since an older PEFT warns of keys that it does not know.
    return tensors, {key: value for key, value in settings.items() if value}


def why_merge(model: Decoder) -> str:
    """Why a server would refuse this model's adapter, or quietly get it wrong. It may be empty.

    A GGUF file holds an A and a B for each linear, one alpha for all, and no head if that is tied.
    """
    layers = lora_layers(model)
    if not layers:
        return ""
    has_variant = any(variant_settings(layer.peft_settings) for layer in layers.values())
    has_several_alphas = len({layer.alpha for layer in layers.values()}) > 1
    is_unusual = has_variant or has_several_alphas or needs_its_class(layers.values())
    # The copy of an adapted head that PEFT stores does no harm.
    others = other_weights(model)[0].keys() - {"lm_head.base_layer.weight"}
    if others or is_unusual or (model.tied and "lm_head" in layers):
        return NOT_PLAIN
    return OTHER_NAMES if model.LOADS_ALONE else ""
