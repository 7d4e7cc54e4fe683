"""`merge`: fold an adapter into its model, with only one layer in memory at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from minilora.core.device import DTYPES, Device
from minilora.errors import InputError
from minilora.files import names
from minilora.files.folder import replacing_result
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.describe import build_model, describe
from minilora.run.loaded import Loaded, folders_read
from minilora.run.processes import choose_device
from minilora.system.memory import tune_allocator
from minilora.system.terminal import chose, interruptible, printable

STORED_DTYPES = {"float16": "fp16", "bfloat16": "bf16"}  # as config.json names them


def merge(config: Config, plugins: Plugins) -> None:
    if not config.adapter or not config.output:
        raise InputError("merge needs --adapter DIR to read, and --output DIR to write.")
    reads = folders_read(config)
    with (
        interruptible(),
        replacing_result(
            config.output, reads, config.overwrite, names.MODEL_NEEDS, merging=True
        ) as aside,
    ):
        description = describe(config, plugins)
        loaded = Loaded(build_model(description), description)
        architecture = description.architecture
        stored = architecture.get("dtype") or architecture.get("torch_dtype")
        if config.dtype == "auto":
            dtype, reason = STORED_DTYPES.get(str(stored), "fp32"), "the base's"
        else:
            dtype, reason = config.dtype, "set by --dtype"
        chose("dtype", dtype, reason)
        quant = description.config.quant
        weights = "original" if quant == "none" else f"dequantised {quant}"
        chose("merging into", f"the {weights} weights", "as the adapter records, or --quant")
        layers = one_at_a_time(loaded, choose_device(config.device))
        loaded.write_model(aside, DTYPES[dtype], layers)
    print(printable(f"Merged model: {Path(config.output).expanduser()}"))


def one_at_a_time(loaded: Loaded, device: Device) -> Iterator[nn.Module]:
    """Each layer is read when it is asked for, and forgotten before the next."""
    tune_allocator(keep_freed=False)
    for layer in loaded.read_weights(device, torch.float32):
        yield layer
        layer.to_empty(device="meta")
