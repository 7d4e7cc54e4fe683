"""A model goes back into files, with all that it takes to use it as it was trained."""

import shutil
import zlib
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from minilora.core.adapt import lora_layers
from minilora.data.conversation import Shared
from minilora.data.portable import portable_template
from minilora.formats import merged
from minilora.formats.peft.save import joins_start, save_adapter
from minilora.formats.record import write_record
from minilora.formats.run_folder import names
from minilora.formats.run_folder.claim import Request
from minilora.loading.description import Description
from minilora.models.decoder import Decoder
from minilora.options.config import TEMPLATES, Config
from minilora.system.disk import Json, write_text


def output_request(config: Config) -> Request:
    return Request(
        output=config.output,
        model=str(config.model),
        adapter=config.adapter,
        tokenizer=config.tokenizer,
        resume=config.resume,
        overwrite=config.overwrite,
    )


def write_adapter(
    folder: Path,
    model: Decoder,
    description: Description,
    base_fingerprint: str,
    replaced: Collection[str],
    plugins: dict[str, str],
) -> None:
    repo = description.repo
    save_adapter(model, folder, repo.name, repo.commit, replaced)
    config = description.config
    form = description.form
    settings = {name: getattr(config, name) for name in ("quant", "system", *TEMPLATES)}
    for name in ("answer_after", "trust_special_tokens", "ignore_columns"):
        if getattr(config, name):
            settings[name] = getattr(config, name)
    template = portable_template(form)
    write_text(folder / names.TEMPLATE, template)
    facts: Json = {
        "base_vocab": description.stored.vocab,
        "base_commit": repo.commit,
        "base_fingerprint": base_fingerprint,
        "template_crc": zlib.crc32(template.encode()),  # It tells that file from one of the user's.
        "brings_tokenizer": description.brings_tokenizer,
        "date": form.wording.today.date().isoformat(),
    }
    if form.shared != Shared():
        facts["shared"] = asdict(form.shared)
    if plugins:
        facts["plugins"] = plugins
    if joins_start(lora_layers(model).values()):
        facts["start_subtracted"] = True
    write_record(folder, settings, facts)
    write_text(folder / names.FORMAT, form.source)
    if description.brings_tokenizer:
        tokenizer = description.tokenizer
        tokenizer.save(folder, tokenizer.chat_template, tokenizer.original_template)


def write_model(
    folder: Path,
    model: Decoder,
    description: Description,
    dtype: torch.dtype,
    layers: Iterable[nn.Module],
) -> None:
    merged.write_weights(folder, model, layers, dtype)
    config = description.architecture
    generation = description.repo.json("generation_config.json")
    merged.write_settings(folder, model, dtype, config, generation, description.form)
    # llama.cpp splits words by this file, where there is one. Tokens that were added to it
    # stand in tokenizer_config.json, but it does not fit a vocabulary that was built anew.
    pieces = description.repo.find("tokenizer.model")
    if pieces and len(description.new_ids) <= len(description.tokenizer.added):
        shutil.copyfile(pieces, folder / "tokenizer.model")
