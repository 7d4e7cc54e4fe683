"""A model with its weights. It is what minilora.load() returns, and what an objective is given."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from minilora.core.batch import Example
from minilora.core.lora import LoRALinear
from minilora.data.dataset import open_rows
from minilora.data.dialects import Shape
from minilora.data.rows import make_row, numbered
from minilora.data.tokenizer import Tokenizer
from minilora.errors import InputError
from minilora.formats.peft.serving import merged_beside, why_to_merge
from minilora.formats.run_folder.claim import replacing_result, weight_names
from minilora.loading.data import check_token, examples_from, reading_of
from minilora.loading.description import Description
from minilora.loading.saving import output_request, write_adapter, write_model
from minilora.loading.skeleton import fill_layers, make_skeleton, open_base, set_compute
from minilora.models.decoder import Decoder
from minilora.models.sampling import (
    DEFAULT_NEW_TOKENS,
    Sampling,
    generating,
    new_tokens,
    read_prefix,
)
from minilora.options.checks import check_arguments
from minilora.options.config import Config
from minilora.system.device import choose_device
from minilora.system.disk import Json
from minilora.system.messages import chose, note
from minilora.system.precision import NAMES, choose_precision
from minilora.system.signals import uninterrupted

GENERATE_OPTIONS = ("temperature", "top_p", "max_new_tokens", "batch_size")


class Answer(NamedTuple):
    text: str
    ended: bool  # whether the model stopped by itself
    final: str  # what follows any reasoning


@dataclass
class Loaded:
    """A model, with the tokenizer and the format that turn rows into its examples."""

    model: Decoder
    description: Description = field(repr=False)
    base_fingerprint: str = field(repr=False)
    replaced: frozenset[str] = field(repr=False)  # the modules whose weights an adapter brought
    _told_to_merge: bool = field(default=False, init=False, repr=False)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.description.tokenizer

    def encode(self, rows: Iterable[Json]) -> list[Example]:
        """Rows of any shape that a data file may have. What is cut or skipped is reported."""
        found = ((None, row) for row in rows)
        source = open_rows(numbered("rows", found), reading_of(self.description.config))
        return list(examples_from([source], self.description))

    def generate(self, prompts: Sequence[Any], **options: Any) -> list[str]:
        """Each prompt is a text or a list of messages. One list of messages alone is one prompt."""
        sampling = sampling_of(Config(**check_arguments(options, GENERATE_OPTIONS, "generate")))
        if isinstance(prompts, str | dict):
            raise InputError("generate takes a list of prompts. Put this one in [ ].")
        prompts = list(prompts)
        if prompts and all(isinstance(prompt, dict) for prompt in prompts):
            prompts = [prompts]
        ids = []
        for number, prompt in enumerate(prompts, 1):
            ids.append(prompt_ids(self.description, prompt, number))
        return [answer.text for answer in complete(self, ids, sampling)]

    def save(self, folder: str | Path, *, merged: bool = False, overwrite: bool = False) -> None:
        """The adapter, or with `merged` a whole model in fp32."""
        description = self.description
        config = replace(description.config, output=str(folder), overwrite=overwrite, resume=False)
        needs = weight_names(lora=not merged, tokenizer=description.brings_tokenizer)
        # These weights exist nowhere else, so a signal waits until they are saved.
        with uninterrupted(), replacing_result(output_request(config), "save", needs) as aside:
            if merged:
                write_model(aside, self.model, description, torch.float32, self.model.layers)
            else:
                plugins = description.record.get("plugins", {})
                fingerprint = self.base_fingerprint
                write_adapter(aside, self.model, description, fingerprint, self.replaced, plugins)
        if merged or self._told_to_merge:  # A loop may save at every step.
            return
        cause = why_to_merge(self.model, self.replaced)
        if cause:
            self._told_to_merge = True
            output = str(merged_beside(Path(folder).expanduser()))
            note(f"{cause} To serve it there, call save({output!r}, merged=True).")


def load_model(
    description: Description,
    layer: type[LoRALinear] | None,
    longest: int,
    master: torch.dtype | None = None,
) -> Loaded:
    """For a command or a notebook, with no memory plan. With a `master`, it may train."""
    device = choose_device(description.config.device)
    fits_fp16 = description.stored.FITS_FP16
    precision, reason = choose_precision(device, description.config.dtype, fits_fp16=fits_fp16)
    if master and precision.needs_scaler and description.config.dtype == "auto":
        precision, _ = choose_precision(device, "fp32")
        reason = "this GPU lacks native bf16, and in fp16 your loop would need a GradScaler"
    chose("compute", NAMES[precision.compute], reason)
    skeleton = make_skeleton(description, layer)
    set_compute(skeleton.model, description, device, precision.compute, longest)
    base = open_base(description)
    for _ in fill_layers(skeleton, description, base, device, master or precision.compute):
        pass
    return Loaded(skeleton.model, description, base.fingerprint(), skeleton.adapter.replaced)


def sampling_of(config: Config) -> Sampling:
    max_new_tokens = config.max_new_tokens or DEFAULT_NEW_TOKENS
    return Sampling(max_new_tokens, config.temperature, config.top_p, config.batch_size)


def prompt_ids(description: Description, prompt: Any, number: int) -> list[int]:
    form = description.form
    if isinstance(prompt, str):
        ids = form.bare_prompt_ids(prompt)
    elif isinstance(prompt, list | tuple):
        row = make_row("prompts", number, None, {"messages": list(prompt)})
        reading = reading_of(description.config, answers=False)
        try:
            ids = form.prompt_ids(reading.read_prompt(row, Shape(chat="messages"), form.escape))
        except InputError as error:
            raise row.error(str(error)) from None
    else:
        raise InputError(
            f"generate: prompt {number} is a {type(prompt).__name__}. Give a text, or a list of "
            'messages such as [{"role": "user", "content": "Hello"}].'
        )
    check_token(max(ids, default=0), description)
    return ids


def complete(loaded: Loaded, prompts: list[list[int]], sampling: Sampling) -> Iterator[Answer]:
    form = loaded.description.form
    stops = form.stops
    tokenizer = loaded.tokenizer
    model = loaded.model
    with generating(model):
        of_all = read_prefix(model, prompts)
        for start in range(0, len(prompts), sampling.batch_size):
            batch = prompts[start : start + sampling.batch_size]
            prefix = of_all if of_all.length else read_prefix(model, batch)
            answers: list[list[int]] = [[] for _ in batch]
            for row, token in new_tokens(model, batch, sampling, stops, tokenizer.size, prefix):
                answers[row].append(token)
            for ids in answers:
                ended = ids[-1] in stops
                text = tokenizer.decode(ids[:-1] if ended else ids)
                yield Answer(form.without_empty_block(text), ended, form.final_answer(text))
