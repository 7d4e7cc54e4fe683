"""`merge`: fold an adapter into its model, with only one layer in memory at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from minilora.errors import InputError
from minilora.formats.run_folder.claim import MODEL_NEEDS, replacing_result
from minilora.loading.description import Description, describe
from minilora.loading.saving import output_request, write_model
from minilora.loading.skeleton import Skeleton, fill_layers, make_skeleton, open_base
from minilora.options.config import Config
from minilora.system.device import choose_device
from minilora.system.memory import tune_allocator
from minilora.system.messages import chose, printable
from minilora.system.precision import DTYPES
from minilora.system.signals import interruptible
from minilora.training.plugins import Plugins

STORED_DTYPES = {"float16": "fp16", "bfloat16": "bf16"}  # as config.json names them


def merge(config: Config, plugins: Plugins) -> None:
    if not config.adapter or not config.output:
        raise InputError("merge needs --adapter DIR to read, and --output DIR to write.")
    with interruptible(), replacing_result(output_request(config), "merge", MODEL_NEEDS) as aside:
        description = describe(config, plugins.family)
        skeleton = make_skeleton(description, plugins.layer)
        dtype = choose_dtype(description)
        weights = "original" if description.quant == "none" else f"dequantised {description.quant}"
        chose("merging into", f"the {weights} weights", "as the adapter records, or --quant")
        write_model(aside, skeleton.model, description, dtype, one_at_a_time(skeleton, description))
    print(printable(f"Merged model: {Path(config.output).expanduser()}"))


def choose_dtype(description: Description) -> torch.dtype:
    name: str = description.config.dtype
    reason = "set by --dtype"
    if name == "auto":
        architecture = description.architecture
        stored = architecture.get("dtype") or architecture.get("torch_dtype")
        name = STORED_DTYPES.get(str(stored), "fp32")
        reason = "the base's"
    chose("dtype", name, reason)
    return DTYPES[name]


def one_at_a_time(skeleton: Skeleton, description: Description) -> Iterator[nn.Module]:
    """Each layer is read when it is asked for, and forgotten before the next."""
    device = choose_device(description.config.device)
    tune_allocator(keep_freed=False)
    for layer in fill_layers(skeleton, description, open_base(description), device, torch.float32):
        yield layer
        layer.to_empty(device="meta")
