"""The ways in from Python. They call the same functions as the commands do."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from minilora.commands import train as train_command
from minilora.commands.hints import Caller
from minilora.core.lora import LoRALinear
from minilora.data.tokenise import BLOCK_LENGTH
from minilora.loading.description import describe
from minilora.loading.loaded import Loaded, load_model
from minilora.models.load import Family
from minilora.options.checks import check_arguments, take_names
from minilora.options.config import TEMPLATES, options_of
from minilora.options.sources import resolve
from minilora.training.metrics import Function
from minilora.training.objective import Objective
from minilora.training.optim import MakeOptimizer
from minilora.training.plugins import check_plugins

LOAD_OPTIONS = (
    *("model", "revision", "tokenizer", "adapter", "quant", "dtype", "attention", "device"),
    *("dropout", *TEMPLATES, "system", "chat_template", "train_on", "max_length"),
    *("answer_after", "trust_special_tokens", "ignore_columns"),
)


def load(
    model: str | Path | None = None,
    *,
    family: Family | None = None,
    layer: type[LoRALinear] | None = None,
    **options: Any,
) -> Loaded:
    """`options` have the names of the flags. The base comes frozen, and in eval mode."""
    plugins = check_plugins(layer=layer, family=family)
    config = resolve(check_arguments({"model": model, **options}, LOAD_OPTIONS, "load"))
    description = describe(config, plugins.family, chatting=True)
    longest = config.max_length or BLOCK_LENGTH  # The kernel suits these, and takes any row.
    return load_model(description, plugins.layer, longest, master=torch.float32)


def train(
    model: str | Path | None = None,
    *,
    layer: type[LoRALinear] | None = None,
    objective: str | Objective | None = None,
    optimizer: str | MakeOptimizer | None = None,
    family: Family | None = None,
    metric: str | Function | Sequence[str | Function] | None = None,
    **options: Any,
) -> train_command.Result:
    """The `train` command. `options` are its flags, under the names that they have in TOML."""
    given = {"objective": objective, "optimizer": optimizer, "metric": metric}
    options |= take_names(given) | {"model": model}
    plugins = check_plugins(layer=layer, family=family, **given)
    settings = check_arguments(options, options_of("train"), "train")
    config = resolve(settings, training=True, own_objective=plugins.has_objective)
    return train_command.train(config, plugins, Caller(from_python=True))
