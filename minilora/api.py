"""The ways in from Python. They call the same functions as the commands do."""

from pathlib import Path
from typing import Any

from minilora.chat.encode import BLOCK_LENGTH
from minilora.commands import train as train_command
from minilora.core.lora import LoRALinear
from minilora.models.load import Family
from minilora.options.config import check_all, options_of
from minilora.options.plugins import take_plugins
from minilora.options.sources import LOADING_OPTIONS, resolve
from minilora.run.describe import describe
from minilora.run.loaded import Loaded, load_model


def load(
    model: str | Path | None = None,
    *,
    family: Family | None = None,
    layer: type[LoRALinear] | None = None,
    **options: Any,
) -> Loaded:
    """`options` have the names of the flags. The base comes frozen, and in eval mode."""
    plugins, _ = take_plugins({"layer": layer, "family": family})
    allowed = (*LOADING_OPTIONS, "adapter", "device", "dropout")
    config = resolve(check_all(options | {"model": model}, "load", allowed))
    description = describe(config, plugins, chatting=True)
    longest = config.max_length or BLOCK_LENGTH  # The kernel suits these, and takes any row.
    return load_model(description, longest, may_train=True)


def train(model: str | Path | None = None, **options: Any) -> train_command.Result:
    """The `train` command. `options` are its plug-ins, and its flags under their TOML names."""
    plugins, settings = take_plugins(options | {"model": model})
    given = check_all(settings, "train", options_of("train"))
    config = resolve(given, training=True, objective=plugins.objective)
    return train_command.train(config, plugins)
