"""A described model takes shape without weights, with its adapter in it. Then it is filled."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from minilora.core.int8 import multiplies_int8
from minilora.core.lora import LoRALinear
from minilora.errors import InputError
from minilora.formats.peft.load import Adapter, load_adapter
from minilora.loading.description import Description
from minilora.models import load
from minilora.models.blueprint import place_stand_ins
from minilora.models.decoder import Decoder
from minilora.models.stream import Base, stream_weights
from minilora.system.attention_kernel import choose_kernel
from minilora.system.device import Device
from minilora.system.messages import chose, note
from minilora.system.precision import NAMES, choose_products, choose_tf32


class Skeleton(NamedTuple):
    model: Decoder
    adapter: Adapter


def make_skeleton(
    description: Description, layer: type[LoRALinear] | None = None, training: bool = False
) -> Skeleton:
    config = description.config
    model = load.skeleton(description.repo, description.architecture, description.family)
    if description.vocab != model.vocab:
        load.resize(model, description.vocab)
    if not config.adapter:
        return Skeleton(model, Adapter(blueprints={}))
    adapter = load_adapter(
        model,
        Path(config.adapter),
        layer=layer,
        training=training,
        dropout=config.dropout,
        tokenizer_size=description.tokenizer.size if description.brings_tokenizer else None,
        start_subtracted=bool(description.record.get("start_subtracted")),
    )
    place_stand_ins(model, adapter.blueprints)
    return Skeleton(model, adapter)


def set_compute(
    model: Decoder, description: Description, device: Device, dtype: torch.dtype, longest: int
) -> None:
    """Fix the compute dtype and the attention kernel, for rows of up to `longest` tokens."""
    pattern = model.pattern
    requested = description.config.attention
    masked = model.needs_mask(longest)
    kernel, reason = choose_kernel(device, dtype, pattern.head_dim, masked, requested)
    model.dtype = dtype
    model.pattern = replace(pattern, kernel=kernel)
    if description.quant == "none":
        chose("frozen", NAMES[dtype], "the compute type, as there is no --quant")
    else:
        chose("frozen", f"{description.quant} linears", "set by --quant, the adapter or the model")
    if description.quant == "w8a8":
        chose("products", *choose_products(device))
    tf32 = choose_tf32(device, dtype, description.config.tf32)
    if tf32:
        chose("tf32", *tf32)
    chose("attention", kernel, reason)


def open_base(description: Description) -> Base:
    """This is where the weights are downloaded."""
    return Base(description.repo, description.stored, description.new_ids)


def fill_layers(
    skeleton: Skeleton, description: Description, base: Base, device: Device, master: torch.dtype
) -> Iterator[nn.Module]:
    """Yields each layer once it has its weights. The model is whole when this is exhausted."""
    model, adapter = skeleton
    quant = description.quant
    yield from stream_weights(model, base, adapter.blueprints, device.name, quant, master)

    if quant == "w8a8" and device.native_int8 and not multiplies_int8(model.device):
        note("torch's int8 product failed its check here, so the weights are dequantised instead.")
    record = description.record
    if "base_fingerprint" in record and record["base_fingerprint"] != base.fingerprint():
        problem = (
            f"{description.config.adapter} was trained on other weights than those of "
            f"{description.repo.name}"
        )
        if description.config.base_is_implied:
            raise InputError(
                f"{problem}. Give the original as --model, or to go on anyway, this one."
            )
        note(f"Warning: {problem}, so it may work less well.")
