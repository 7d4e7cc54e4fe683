"""All that is known of a model before its weights are read, so that a mistake costs no download."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from minilora import fast
from minilora.chat.conversation import Shared
from minilora.chat.format import Format
from minilora.chat.tokenizer import Tokenizer
from minilora.core.device import DTYPE_NAMES, DTYPES, Device, activation_bits, choose_dtype
from minilora.data.dialects import Shape
from minilora.errors import InputError, reading
from minilora.files.adapter import load_adapter
from minilora.files.record import plugin_name, read_record
from minilora.models.decoder import Decoder
from minilora.models.falcon import rename_old_falcon_keys
from minilora.models.load import FAMILIES, resize, skeleton, stop_ids
from minilora.models.vision import text_half
from minilora.options.config import Config
from minilora.options.plugins import Plugins
from minilora.run.checkpoint import new_progress
from minilora.run.format import choose_format, choose_tokenizer
from minilora.system.disk import Json, optional_json, read_json
from minilora.system.hub import commit_of, download_model
from minilora.system.terminal import chose


@dataclass(frozen=True)
class Description:
    config: Config  # with its quant decided
    plugins: Plugins
    folder: Path  # of the base's configs, which for a model on the Hub lies in the cache
    architecture: Json  # its config.json, with the keys of any text_config at the top
    stored: Decoder  # a skeleton of the model as its checkpoint has it, which is never filled
    record: Json  # the adapter's minilora.json, if there is one
    form: Format
    new_ids: range  # the tokens that the base has no rows for
    brings_tokenizer: bool  # whether the tokenizer differs from the base's own

    @property
    def commit(self) -> str | None:
        return None if Path(str(self.config.model)).is_absolute() else commit_of(self.folder)

    @property
    def may_quantise(self) -> bool:
        """Whether --quant is worth suggesting."""
        return not (
            self.architecture.get("quantization_config")
            or self.config.unfreeze
            or self.config.compile
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return self.form.tokenizer

    @property
    def max_length(self) -> int:
        limit = self.stored.sizes.positions
        return self.config.max_length or min(self.config.row_limit or limit, limit)

    @property
    def vocab(self) -> int:
        """A new tokenizer can make the model's tables longer, but never drops their spare rows."""
        return max(self.stored.vocab, self.tokenizer.size if self.brings_tokenizer else 0)


def describe(
    config: Config,
    plugins: Plugins,
    shapes: Sequence[Shape] = (),
    progress: Json | None = None,
    chatting: bool = False,
    training: bool = False,
) -> Description:
    """The `shapes` of the data decide the format, along with the `progress` of an earlier run."""
    progress = progress or new_progress()
    name = config.model
    revision = config.revision
    if revision and Path(name).is_absolute():
        raise InputError(f"--revision is for the Hub, and {name} is a folder. Drop it.")
    if (name, revision) == tuple(map(progress["settings"].get, ("model", "revision"))):
        revision = progress["base"].get("commit") or revision  # Its branch may have moved since.
    folder = download_model(name, revision)
    whole = rename_old_falcon_keys(read_json(folder / "config.json"))
    architecture = text_half(whole)

    record = read_record(config.adapter)
    family = plugins.family or FAMILIES.get(str(architecture.get("model_type")))
    needed = record.get("plugins", {}).get("family")
    if needed and plugin_name(family) != needed:
        raise InputError(
            f"The adapter in {config.adapter} needs the family {needed!r} that it was trained "
            "with. Use the script that passes that class to minilora.main(family=...). In Python, "
            "give load(family=...)."
        )
    stored = skeleton(architecture, family, f"config.json of {name}")
    chose("model", name, f"{architecture.get('model_type')}, {len(stored.layers)} layers")
    limit = stored.sizes.positions
    if (config.max_length or 0) > limit:
        raise InputError(f"This model takes at most {limit} tokens. Lower --max-length.")
    if record.get("base_vocab", stored.vocab) != stored.vocab:
        raise InputError(
            f"{config.adapter} was trained on a vocabulary of {record['base_vocab']} rows, and "
            f"{name} has {stored.vocab}. Give the --model that it was trained on."
        )
    config = replace(config, quant=choose_quant(config, architecture))

    tokenizer, new_ids, brings_tokenizer = choose_tokenizer(config, folder, record, stored.vocab)
    stops = stop_ids(architecture, whole, optional_json(folder / "generation_config.json"))
    stops = [token for token in stops if token < tokenizer.size]
    form = choose_format(
        config, record, tokenizer, list(shapes), stops, chatting, progress["date"], training
    )
    if progress["shared"]:  # The adapter that brought them may have been trained further since.
        form.shared = replace(Shared(**progress["shared"]), thinking=form.shared.thinking)
    return Description(
        config, plugins, folder, architecture, stored, record, form, new_ids, brings_tokenizer
    )


def choose_quant(config: Config, architecture: Json) -> Any:
    """--quant, unless the checkpoint is quantised already."""
    stored = architecture.get("quantization_config")
    if not stored:
        return config.quant or "none"
    with reading(Path(config.model, "config.json")):
        method = stored.get("quant_method", "bitsandbytes")
        kind = stored.get("bnb_4bit_quant_type", "fp4") if stored.get("load_in_4bit") else "int8"
    if method != "bitsandbytes" or kind not in ("int8", "nf4", "fp4"):
        raise InputError(
            f"{config.model} is quantised with {method}, and only bitsandbytes' int8, nf4 and fp4 "
            "are supported. Use the model that it was made from, with --quant nf4 or --quant int8."
        )
    if config.quant not in (None, kind):
        raise InputError(
            f"{config.model} is stored in {kind}, so it cannot be {config.quant}. "
            f"Use --quant {kind}, or give the unquantised model as --model."
        )
    return kind


def build_model(description: Description, training: bool = False) -> Decoder:
    """The skeleton of the described model, with any --adapter in it."""
    fast.swap_in()
    config = description.config
    model = skeleton(description.architecture, description.plugins.family)
    if description.vocab != model.vocab:
        resize(model, description.vocab)
    if config.adapter:
        load_adapter(
            model,
            Path(config.adapter),
            layer=description.plugins.layer,
            training=training,
            dropout=config.dropout,
            tokenizer_size=description.tokenizer.size if description.brings_tokenizer else None,
            start_subtracted=bool(description.record.get("start_subtracted")),
        )
    return model


def set_compute(
    model: Decoder,
    config: Config,
    device: Device,
    longest: int,
    forced: tuple[str, str] | None = None,
) -> None:
    """Fix the compute dtype, and the attention kernel for rows of up to `longest` tokens.

    `forced` is a dtype and a reason, which take the place of --dtype auto.
    """
    model.dtype, reason = choose_dtype(device, config.dtype, config.master_dtype, model.FITS_FP16)
    if forced and config.dtype == "auto":
        model.dtype, reason = DTYPES[forced[0]], forced[1]
    chose("compute", DTYPE_NAMES[model.dtype], reason)
    chose("quant", config.quant, "of the frozen linears, by --quant, the adapter or the model")
    if config.quant == "w8a8":
        bits = 8 * (device.capability >= (8, 0))
        if device.kind == "cpu":
            bits = activation_bits(torch.device("cpu"))
        reason = "8 bits need AVX-512 VNNI or a GPU of capability 8.0, and 7 need AVX2"
        chose("products", f"int8, of {bits}-bit activations" if bits else "dequantised", reason)
    kernel, reason = fast.set_attention(model, device, model.needs_mask(longest), config.attention)
    chose("attention", kernel, reason)
