"""For notebooks and one's own loop: the same parts that the commands use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from minilora.assemble import Assembly
from minilora.config import Config, check_all
from minilora.data.batches import make_batch as make_batch
from minilora.data.dataset import open_rows
from minilora.data.examples import Example as Example
from minilora.data.rows import numbered
from minilora.disk import Json
from minilora.generate import complete
from minilora.lora import LoRALinear as LoRALinear
from minilora.lora import add_lora as add_lora
from minilora.lora import lora_disabled as lora_disabled
from minilora.merge import write_model
from minilora.messages import InputError as InputError
from minilora.models.decoder import Decoder
from minilora.models.load import Family
from minilora.output import replacing_result, weight_names
from minilora.settings import settle
from minilora.signals import uninterrupted
from minilora.step import token_losses as token_losses

# fmt: off
LOAD = (
    "model", "revision", "tokenizer", "adapter", "quant", "dtype", "attention", "device", "dropout",
    "prompt_template", "response_template", "text_template", "system", "chat_template", "train_on",
    "max_length",
)
# fmt: on
GENERATE = ("temperature", "top_p", "max_new_tokens", "batch_size")


def only(options: Json, allowed: Sequence[str], where: str) -> Json:
    given = check_all(options, where)
    if extra := [name for name in given if name not in allowed]:
        raise InputError(f"{where} does not take {extra[0]}. It takes {', '.join(allowed)}.")
    return given


@dataclass
class Loaded:
    """A model, with the tokenizer and format that turn rows into its examples."""

    model: Decoder
    _parts: Assembly

    def encode(self, rows: Iterable[Json]) -> list[Example]:
        """Rows of any shape that a data file may have. What is cut or skipped is reported."""
        source = open_rows(self._parts.config, numbered("rows", ((None, row) for row in rows)))
        return list(self._parts.examples([source]))

    def generate(self, prompts: Sequence[str], **options: Any) -> list[str]:
        if isinstance(prompts, str):
            raise InputError("generate takes a list of prompts. Put this one in [ ].")
        config, form = Config(**only(options, GENERATE, "generate")), self._parts.form
        ids = [form.bare_prompt_ids(text) for text in prompts]
        return [text for text, _ in complete(self.model, form, ids, config)]

    def save(self, folder: str | Path, *, merged: bool = False, overwrite: bool = False) -> None:
        """The adapter in PEFT's format, or with `merged` a whole model in fp32."""
        config = replace(self._parts.config, output=str(folder), overwrite=overwrite)
        needs = weight_names(lora=not merged, tokenizer=not self._parts.own_tokenizer)
        # These weights exist nowhere else, so a signal waits until they are saved.
        with uninterrupted(), replacing_result(config, "save", needs) as aside:
            if merged:
                write_model(aside, self._parts, torch.float32)
            else:
                self._parts.save_adapter(aside)


def load(
    model: str | Path | None = None, *, family: Family | None = None, **options: Any
) -> Loaded:
    """`options` have the names of the flags. The base comes frozen, and in eval mode."""
    config = settle(only({"model": model, **options}, LOAD, "load"))
    parts = Assembly(config, chatting=True, family=family)
    parts.load_for_use(parts.max_length, master=torch.float32)
    return Loaded(parts.model, parts)
