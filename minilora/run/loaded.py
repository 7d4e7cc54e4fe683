"""A model with its weights. It is what minilora.load() returns, and what an objective is given."""

import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minilora.chat.built_in import export_template
from minilora.chat.tokenizer import Tokenizer
from minilora.core.adapt import lora_layers
from minilora.core.batch import Example
from minilora.core.device import Device
from minilora.errors import InputError
from minilora.fast.decode import cache_for, generating
from minilora.files import names
from minilora.files.adapter import joins_start, why_merge, write_adapter
from minilora.files.folder import replacing_result
from minilora.files.merged import write_model
from minilora.files.record import write_record
from minilora.models.decoder import Decoder
from minilora.models.generate import DEFAULT_NEW_TOKENS, Sampling, new_seeds, new_tokens
from minilora.models.stream import BaseWeights, stream_weights
from minilora.options.config import TEMPLATES, Config, check_all
from minilora.run.data import encode_rows, prompt_ids
from minilora.run.describe import Description, build_model, set_compute
from minilora.run.processes import choose_device
from minilora.system.disk import Json, write_text
from minilora.system.hub import PROCESSOR_FILES, download_weights
from minilora.system.terminal import note, uninterrupted
from minilora.training.distributed import ALONE, World
from minilora.training.objective import Sample

GENERATE_OPTIONS = ("temperature", "top_p", "max_new_tokens", "batch_size")
# An adapter's record always has the first of these settings, and the others if they are in use.
ALWAYS_RECORDED = ("quant", "system", *TEMPLATES)
RECORDED_IN_USE = ("answer_after", "trust_special_tokens", "ignore_columns")


@dataclass(repr=False)
class Loaded:
    """A model, with the tokenizer and the format that turn rows into its examples."""

    model: Decoder
    description: Description
    base_fingerprint: str = ""
    # In a run, sample() is shared among its processes, and answers as many rows at once as fit.
    world: World = ALONE
    answers_at_once: int = Config.batch_size

    @property
    def tokenizer(self) -> Tokenizer:
        return self.description.tokenizer

    @cached_property
    def weights(self) -> BaseWeights:
        folder = download_weights(self.description.config.model, self.description.commit)
        return BaseWeights(folder, self.model)

    def encode(self, rows: Iterable[Json]) -> list[Example]:
        """Rows of any shape that a data file may have. What is cut or skipped is reported."""
        return encode_rows(rows, self.description)

    def generate(self, prompts: Sequence[Any], **options: Any) -> list[str]:
        """Each prompt is a text or a list of messages. One list of messages alone is one prompt."""
        sampling = sampling_of(Config(**check_all(options, "generate", GENERATE_OPTIONS)))
        return [answer.text for answer in self.complete(self.ids_of(prompts), sampling)]

    def sample(self, prompts: Sequence[Any], **options: Any) -> list[Sample]:
        """As generate(), but at random, and with the ids. A run's settings are the defaults."""
        config = self.description.config
        usual: Json = {
            "temperature": config.temperature or 1,
            "max_new_tokens": config.max_new_tokens,
            "batch_size": self.answers_at_once,
        }
        sampling = sampling_of(Config(**usual | check_all(options, "sample", GENERATE_OPTIONS)))
        return list(self.complete(self.ids_of(prompts), sampling, self.world))

    def ids_of(self, prompts: Sequence[Any]) -> list[list[int]]:
        if isinstance(prompts, str | dict):
            raise InputError("Give a list of prompts. Put this one in [ ].")
        prompts = list(prompts)
        if prompts and all(isinstance(prompt, dict) for prompt in prompts):
            prompts = [prompts]
        return [prompt_ids(prompt, self.description, n) for n, prompt in enumerate(prompts, 1)]

    def complete(
        self, prompts: list[list[int]], sampling: Sampling, world: World = ALONE
    ) -> Iterator[Sample]:
        """Each process makes its share of the answers, and all get all of them."""
        form = self.description.form
        if world.sharded:  # These fetch each layer together, so each must answer all.
            world = ALONE
        seeds = new_seeds(len(prompts))
        at_once = sampling.batch_size * world.size
        with generating(self.model):
            cache: Any = prompts and cache_for(self.model, prompts)
            for start in range(0, len(prompts), at_once):
                share = slice(start + world.rank, start + at_once, world.size)
                own = prompts[share]
                answers: list[list[int]] = [[] for _ in own]
                tokens = new_tokens(
                    self.model, own, sampling, form.stops, self.tokenizer.size, cache, seeds[share]
                )
                for row, token in tokens if own else ():
                    answers[row].append(token)
                by_rank = world.gather(answers)
                for number, prompt in enumerate(prompts[start : start + at_once]):
                    row, rank = divmod(number, world.size)
                    ids = by_rank[rank][row]
                    example = Example(prompt + ids, [False] * len(prompt) + [True] * len(ids))
                    text = form.without_empty_block(self.answer_text(example))
                    yield Sample(text, ids[-1] in form.stops, example)

    def answer_text(self, example: Example) -> str:
        """All that was sampled, but for the token that ended it."""
        stops = self.description.form.stops
        return self.tokenizer.decode([token for token in compress(*example) if token not in stops])

    def final_answer(self, answer: Sample) -> str:
        """What follows any reasoning."""
        return self.description.form.final_answer(self.answer_text(answer.example))

    def save(self, folder: str | Path, *, merged: bool = False, overwrite: bool = False) -> None:
        """The adapter, or with `merged` a whole model in fp32."""
        description = self.description
        needs = names.weight_names(lora=not merged, tokenizer=description.brings_tokenizer)
        reads = folders_read(description.config)
        # These weights exist nowhere else, so a signal waits until they are saved.
        with uninterrupted(), replacing_result(str(folder), reads, overwrite, needs) as aside:
            if merged:
                self.write_model(aside, torch.float32, self.model.layers)
            else:
                self.write_adapter(aside)
        if not merged and (reason := why_merge(self.model)):
            note(f"{reason} To serve it there, call save(FOLDER, merged=True).")

    def write_adapter(self, folder: Path) -> None:
        """PEFT's two files, and all else that it takes to use the adapter as it was trained."""
        description = self.description
        config = description.config
        form = description.form
        write_adapter(folder, self.model, config.model, description.commit)
        template = export_template(form)
        write_text(folder / names.TEMPLATE, template)
        write_text(folder / names.FORMAT, form.source)
        in_use = [name for name in RECORDED_IN_USE if getattr(config, name)]
        settings = {name: getattr(config, name) for name in (*ALWAYS_RECORDED, *in_use)}
        facts = {
            "base_vocab": description.stored.vocab,
            "base_commit": description.commit,
            "base_fingerprint": self.base_fingerprint,
            "template_crc": zlib.crc32(template.encode()),  # It tells that file from the user's.
            "brings_tokenizer": description.brings_tokenizer,
            "date": form.today.date().isoformat(),
            "shared": asdict(form.shared),
            "plugins": config.plugins or description.record.get("plugins", {}),
            "start_subtracted": joins_start(lora_layers(self.model).values()),
        }
        write_record(folder, settings, facts)
        if description.brings_tokenizer:
            tokenizer = self.tokenizer
            tokenizer.save(folder, tokenizer.chat_template, tokenizer.original_template)

    def write_model(self, folder: Path, dtype: torch.dtype, layers: Iterable[nn.Module]) -> None:
        description = self.description
        write_model(folder, self.model, layers, dtype, self.weights, description.form)
        # llama.cpp splits words by this file, where there is one. Tokens that were added to it
        # stand in tokenizer_config.json, but it does not fit a vocabulary that was built anew.
        pieces = ["tokenizer.model"] * (len(description.new_ids) <= len(self.tokenizer.added))
        for name in (*pieces, *PROCESSOR_FILES):
            if (description.folder / name).is_file():
                shutil.copyfile(description.folder / name, folder / name)

    def read_weights(self, device: Device, master: torch.dtype) -> Iterator[nn.Module]:
        """Yields each layer once it has its weights. The model is whole when this is exhausted."""
        description = self.description
        config = description.config
        weights = self.weights
        was_tied = self.model.tied
        yield from stream_weights(
            self.model, weights, device.name, str(config.quant), master, description.new_ids
        )
        if was_tied and not self.model.tied:
            note("config.json ties the head to the embedding, but they differ, so both are kept.")
        self.base_fingerprint = weights.fingerprint(weights.key_of)
        weights.open.clear()
        if description.record.get("base_fingerprint") not in (None, self.base_fingerprint):
            problem = f"{config.adapter} was trained on other weights than those of {config.model}"
            if config.base_is_implied:
                raise InputError(
                    f"{problem}. Give the original as --model, or to go on anyway, this one."
                )
            note(f"Warning: {problem}, so it may work less well.")


def load_model(description: Description, longest: int, may_train: bool = False) -> Loaded:
    """For a command or a notebook, with no memory plan."""
    device = choose_device(description.config.device)
    model = build_model(description)
    forced = None
    if may_train and not device.native_bf16:
        forced = ("fp32", "there is no native bf16, and in fp16 your loop would need a GradScaler")
    set_compute(model, description.config, device, longest, forced)
    loaded = Loaded(model, description, answers_at_once=description.config.batch_size)
    for _ in loaded.read_weights(device, torch.float32 if may_train else model.dtype):
        pass
    return loaded


def folders_read(config: Config) -> tuple[str | None, ...]:
    """A command's output must not replace these."""
    return config.model, config.adapter, config.tokenizer


def sampling_of(config: Config) -> Sampling:
    max_new_tokens = config.max_new_tokens or DEFAULT_NEW_TOKENS
    return Sampling(max_new_tokens, config.temperature or 0, config.top_p, config.batch_size)
