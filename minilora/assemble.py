"""What every command starts from: a model with its adapter, its tokenizer and its format.

All of it is checked on an empty model, so a mistake shows before any weights are downloaded.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch
from torch import nn

from minilora.adapter import load_adapter, save_adapter
from minilora.attention import choose_kernel
from minilora.config import Config
from minilora.data.chat import Format, choose_template, template_file
from minilora.data.dataset import Source, read_examples
from minilora.data.examples import Examples
from minilora.data.split import split
from minilora.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from minilora.device import Device, choose_device
from minilora.disk import Json
from minilora.hub import Repo
from minilora.messages import InputError, chose, note
from minilora.models import load
from minilora.precision import NAMES, Precision, choose_precision
from minilora.record import read_record, write_record


class Assembly:
    """Its `config` has the length and the quantisation decided. `sources` decide the format."""

    def __init__(
        self,
        config: Config,
        sources: Sequence[Source] = (),
        chatting: bool = False,
        date: str | None = None,
        family: load.Family | None = None,
        commit: str | None = None,
    ) -> None:
        self.repo = Repo(str(config.model), config.revision, commit=commit)
        if config.revision and self.repo.local:
            raise InputError(f"--revision is for the Hub, and {config.model} is a folder. Drop it.")
        self.about = load.read_config(self.repo)
        self.model = model = load.skeleton(self.repo, self.about, family)
        chose("model", config.model, f"{self.about['model_type']}, {len(model.layers)} layers")
        stored = load.stored_quant(self.repo, self.about)
        if stored != "none" and config.quant not in (None, stored):
            raise InputError(
                f"{config.model} is stored in {stored}, so it cannot be {config.quant}. "
                f"Use --quant {stored}, or give the unquantised model as --model."
            )
        limit = model.sizes.positions
        if (config.max_length or 0) > limit:
            raise InputError(f"This model takes at most {limit} tokens. Lower --max-length.")
        self.max_length, self.quant = config.max_length or min(1024, limit), config.quant or stored
        self.config = replace(config, max_length=self.max_length, quant=self.quant)  # type: ignore[arg-type]
        self.record = record = read_record(config.adapter)
        if (vocab := record.get("base_vocab", model.vocab)) != model.vocab:
            raise InputError(
                f"{config.adapter} was trained on a vocabulary of {vocab} rows, and {config.model} "
                f"has {model.vocab}. Give the --model that it was trained on."
            )
        self.tokenizer, self.new_ids, self.own_tokenizer = self.find_tokenizer()
        if not self.own_tokenizer:
            load.resize(model, max(model.vocab, self.tokenizer.size))  # never drops spare rows
        shapes = [source.shape for source in sources]
        template, reason = choose_template(config, self.tokenizer, shapes, chatting)
        note(f"{'format':<14}{reason}")
        stops = [n for n in load.stop_ids(self.repo, self.about) if n < self.tokenizer.size]
        today = datetime.fromisoformat(date or record.get("date") or f"{datetime.now():%Y-%m-%d}")
        self.form = Format(self.config, self.tokenizer, template, stops, today)

    def find_tokenizer(self) -> tuple[Tokenizer, range, bool]:
        """The tokenizer, the ids that the base has no rows for, and whether it is the base's."""
        config, other = self.config, None
        if config.tokenizer:
            other = Repo(config.tokenizer)
            chose("tokenizer", other.name, "set by --tokenizer")
        elif config.adapter and has_tokenizer(Repo(config.adapter)):
            if self.record.get("brings_tokenizer", True):
                other = Repo(config.adapter)
                chose("tokenizer", other.name, "the adapter brings its own")
            else:
                reason = f"the adapter was trained with it, not with the one in {config.adapter}"
                chose("tokenizer", "the model's", reason)
        tokenizer, known = load_tokenizer(other or self.repo), self.model.vocab
        if other is None:
            known = min(known, tokenizer.size)
        else:
            with suppress(InputError):  # an unusable one may be why another is given
                old, new = load_tokenizer(self.repo).core.get_vocab(), tokenizer.core.get_vocab()
                known = min(known, max(old.values()) + 1)
                if moved := sum(new.get(token) != number for token, number in old.items()):
                    note(f"Warning: {moved:,} of the model's tokens have other ids in this one.")
        if config.add_tokens:
            # A token that the chat template writes is structure, and no turn may forge it.
            template = template_file(config.chat_template) or tokenizer.chat_template or ""
            special = [token for token in config.add_tokens if token in template]
            if had := [t for t in config.add_tokens if tokenizer.core.token_to_id(t) is not None]:
                note(f"Not new, so they keep their ids and rows: {' '.join(had)}")
            tokenizer = tokenizer.extended(config.add_tokens, special)
        own = other is None and not config.add_tokens
        return tokenizer, range(0) if own else range(known, tokenizer.size), own

    def examples(self, sources: list[Source], max_rows: int | None = None) -> Examples:
        examples = read_examples(sources, self.form, max_rows)
        if self.tokenizer.size > self.model.vocab:
            self.check_token(max(examples.ids))
        return examples

    def split(
        self, sources: list[Source], held_out: list[Source]
    ) -> tuple[Examples, Examples, Examples]:
        """All examples of --data, those to train on, and the held-out ones."""
        every = self.examples(sources, self.config.max_rows)
        return every, *split(self.config, every, self.examples(held_out) if held_out else None)

    def check_token(self, number: int) -> None:
        if number >= self.model.vocab:
            text = self.tokenizer.decode([number])
            raise InputError(
                f"The token {text!r} has id {number}, but the model has {self.model.vocab} rows. "
                f"Remove it from the text, or train a row for it with --add-tokens {text!r}."
            )

    def attach_adapter(self) -> dict[str, str]:
        """Returns the adapter's fingerprints."""
        if not self.config.adapter:
            return {}
        tokens = None if self.own_tokenizer else self.tokenizer.size
        return load_adapter(self.model, Path(self.config.adapter), self.config.dropout, tokens)

    def save_adapter(self, folder: Path) -> None:
        """The adapter, with all that it takes to use it as it was trained."""
        save_adapter(self.model, folder, self.repo.name, self.repo.revision)
        facts = {
            "base_vocab": self.model.stored_vocab,
            "base_commit": self.repo.commit,
            "base_fingerprint": self.model.stored_fingerprint,
            "brings_tokenizer": not self.own_tokenizer,
        }
        write_record(folder, self.form, facts)
        if not self.own_tokenizer:
            self.tokenizer.save(folder, self.tokenizer.chat_template)

    def describe_base(self) -> Json:
        """What tells this base from any other. Its weights must have been read."""
        fingerprint = self.model.stored_fingerprint
        return {"commit": self.repo.commit, "fingerprint": fingerprint, "config": self.about}

    def configure(self, device: Device, precision: Precision, longest: int) -> None:
        """Fix the compute dtype and the attention kernel, for rows of up to `longest` tokens."""
        dtype, pattern, asked = precision.compute, self.model.pattern, self.config.attention
        masked = pattern.masked(longest)
        kernel, reason = choose_kernel(device, dtype, pattern.head_dim, masked, asked)
        self.model.dtype, self.model.pattern = dtype, replace(pattern, kernel=kernel)
        if self.quant == "none":
            chose("frozen", NAMES[dtype], "the compute type, as there is no --quant")
        else:
            chose("frozen", f"{self.quant} linears", "set by --quant, the adapter or the model")
        chose("attention", kernel, reason)

    def stream(self, device: Device, master: torch.dtype) -> Iterator[nn.Module]:
        model, repo = self.model, self.repo
        yield from load.stream_weights(model, repo, device.name, self.quant, master, self.new_ids)
        if self.record.get("base_fingerprint") not in (None, model.stored_fingerprint):
            commit = self.record.get("base_commit")
            source = f" Those are in commit {commit!r}, which --revision selects." if commit else ""
            note(
                f"Warning: {self.config.adapter} was trained on other weights than those of "
                f"{repo.name}, so it may work less well.{source}"
            )

    def load_for_use(self, longest: int, master: torch.dtype | None = None) -> None:
        """Read the weights, for a command or a notebook that has no memory plan to make."""
        device = choose_device(self.config.device)
        precision, reason = choose_precision(device, self.config.dtype)
        chose("compute", NAMES[precision.compute], reason)
        self.attach_adapter()
        self.configure(device, precision, longest)
        for _ in self.stream(device, master or precision.compute):
            pass
