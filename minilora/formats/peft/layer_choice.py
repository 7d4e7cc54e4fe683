"""Which class a stored adapter is loaded into. Nothing that is stored is ever imported."""

from pathlib import Path

from minilora.core.adapt import has_hook
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.formats.peft.config import OWN_TYPE, stated_settings, unsupported, variant_settings
from minilora.formats.peft.dora import DoRALinear
from minilora.system.disk import Json
from minilora.system.messages import chose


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
                reason = f"as the adapter is stored, so {given.__name__} is not used"
                chose("layer", built_in.__name__, reason)
            return built_in, True
    key = min(variant.keys() - {"use_dora"} or variant)
    raise unsupported(folder, key, variant[key])


def is_stored_as(layer: type[LoRALinear], config: Json) -> bool:
    stated = stated_settings(layer)
    if stated is None or variant_settings(stated) != variant_settings(config):
        return False
    return all(config.get(key) == value for key, value in stated.items())
