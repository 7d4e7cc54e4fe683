"""What trains: a new adapter or a stored one, and whole modules beside it."""

from collections.abc import Sequence
from pathlib import Path

from minilora.core.adapt import (
    check_names,
    ends_in,
    layer_number,
    linear_paths,
    outer_modules,
    target_paths,
    trainable,
)
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.formats.peft.config import read_adapter_config
from minilora.loading.description import Description
from minilora.loading.skeleton import Skeleton
from minilora.models.blueprint import Blueprint, place_stand_ins
from minilora.models.decoder import Decoder
from minilora.models.tokens import TrainedTokens
from minilora.options.config import Config


def choose_what_trains(
    skeleton: Skeleton, description: Description, layer: type[LoRALinear] | None
) -> None:
    config = description.config
    model = skeleton.model
    blueprints = skeleton.adapter.blueprints
    if config.adapter:
        check_same_linears(config, model, list(blueprints))
    else:
        blueprint = Blueprint(layer or LoRALinear, config.rank, config.alpha, config.dropout)
        blueprints.update(dict.fromkeys(adapted_paths(config, model), blueprint))
        place_stand_ins(model, blueprints)
    if layer and not blueprints:
        raise InputError(f"--targets none leaves no place for {layer.__name__}. Drop it.")
    unfreeze(model, config.unfreeze)
    if not trainable(model) and not description.new_ids:
        raise InputError("--targets none leaves nothing to train. Add --unfreeze, as in `all`.")


def adapted_paths(config: Config, model: Decoder) -> list[str]:
    if "lm_head" in config.targets:
        raise InputError("The head takes no LoRA here. Train it whole with --unfreeze lm_head.")
    check_names([*linear_paths(model), "all-linear", "none"], config.targets, "--targets")
    count = len(model.layers)
    if config.layers and "none" in config.targets:
        raise InputError("--layers says where LoRA goes, and --targets none has none. Drop one.")
    if config.layers and config.layers[-1] >= count:
        raise InputError(
            f"--layers has {config.layers[-1]}, but this model's {count} layers are numbered from "
            f"0 to {count - 1}. Choose among those."
        )
    return target_paths(model, config.targets, config.layers)


def check_same_linears(config: Config, model: Decoder, adapted: list[str]) -> None:
    """An adapter brings its own targets and layers, which the flags may only repeat."""
    numbers = {layer_number(path) for path in adapted}
    own_layers = tuple(sorted(number for number in numbers if number is not None))
    if config.layers not in (None, own_layers):
        shown = " ".join(map(str, own_layers))
        raise InputError(f"--layers differs from the adapter's own, {shown}. Drop --layers.")
    own = read_adapter_config(Path(str(config.adapter))).get("target_modules", Config.targets)
    if config.targets in (tuple(own), (own,)):
        return
    if adapted_paths(config, model) != adapted:
        raise InputError(f"--targets differs from the adapter's own, {own}. Drop --targets.")


def unfreeze(model: Decoder, names: Sequence[str]) -> None:
    """Train whole the modules whose paths end in one of `names`. A tied pair trains as one."""
    if not names:
        return
    modules = {}
    for path, module in outer_modules(model):
        if path and not path.endswith(".base") and list(module.parameters()):
            modules[path] = module
    check_names([*modules, "all"], names, "--unfreeze")
    chosen = tuple(f"{path}." for path in modules if "all" in names or ends_in(path, names))
    for path, module in modules.items():
        if not f"{path}.".startswith(chosen):
            continue
        if isinstance(module, LoRALinear | TrainedTokens):
            raise InputError(
                f"{path} has an adapter and is in --unfreeze too. Take it out of one of them; "
                "a full fine-tune is --targets none --unfreeze all."
            )
        for param in module.parameters(recurse=False):
            param.requires_grad_(True)
