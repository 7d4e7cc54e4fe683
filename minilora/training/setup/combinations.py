"""Settings that cannot go together. Advice is put through these checks too, before it is given."""

from minilora.core.adapt import linear_paths, lora_layers
from minilora.errors import InputError
from minilora.loading.description import Description, check_quant
from minilora.models.decoder import Decoder, unwrapped
from minilora.options.config import Config
from minilora.system.device import Device
from minilora.training.plugins import Plugins


def check_combination(
    config: Config, plugins: Plugins, description: Description, skeleton: Decoder, device: Device
) -> None:
    check_quant(config, description.stored_quant)
    quantised = config.quant != "none"
    if quantised:
        for path in linear_paths(skeleton):
            weight = unwrapped(skeleton.get_submodule(path)).weight
            if weight.requires_grad and weight.is_meta:  # One that an adapter brings stays dense.
                raise InputError(
                    f"{path} is quantised, so it cannot be unfrozen. Use --quant none."
                )
    if config.optimizer != "adamw" and plugins.optimizer:
        raise InputError(
            f"--optimizer {config.optimizer} is set, but a function makes the optimiser. Drop one."
        )
    if config.optimizer != "adamw" and device.kind == "mps":
        raise InputError(f"--optimizer {config.optimizer} needs a CPU or CUDA. Use adamw.")
    if config.compile and (config.shard or quantised):
        raise InputError("--compile goes with neither --quant nor --shard. Drop one of them.")
    if config.shard and not lora_layers(skeleton):
        raise InputError("--shard spreads a frozen base under LoRA. Drop it, or --targets none.")
