"""All that is known of a model before its weights are read, so that a mistake costs no download."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from minilora.data.chat import Format
from minilora.data.dialects import Shape
from minilora.data.tokenizer import Tokenizer
from minilora.errors import InputError
from minilora.formats.record import plugin_name, read_record
from minilora.loading.format import choose_format
from minilora.loading.vocabulary import choose_tokenizer
from minilora.models import load
from minilora.models.decoder import Decoder
from minilora.models.load import FAMILIES, Family
from minilora.options.config import Config
from minilora.system.disk import Json
from minilora.system.hub import Repo
from minilora.system.messages import chose


@dataclass(frozen=True)
class Description:
    config: Config  # with its quant decided
    repo: Repo
    architecture: Json  # the model's config.json
    family: Family
    stored: Decoder  # a skeleton of the model as its checkpoint has it, which is never filled
    stored_quant: str
    record: Json  # the adapter's minilora.json, if there is one
    form: Format
    new_ids: range  # the tokens that the base has no rows for
    brings_tokenizer: bool  # whether the tokenizer differs from the base's own

    @property
    def tokenizer(self) -> Tokenizer:
        return self.form.tokenizer

    @property
    def quant(self) -> str:
        return self.config.quant or self.stored_quant

    @property
    def max_length(self) -> int:
        limit = self.stored.sizes.positions
        return self.config.max_length or min(self.config.row_limit or limit, limit)

    @property
    def vocab(self) -> int:
        """A new tokenizer can make the model's tables longer, but never drops their spare rows."""
        if self.brings_tokenizer:
            return max(self.stored.vocab, self.tokenizer.size)
        return self.stored.vocab


def describe(
    config: Config,
    family: Family | None = None,
    shapes: Sequence[Shape] = (),
    chatting: bool = False,
    today: str | None = None,
    commit: str | None = None,
    training: bool = False,
) -> Description:
    """The `shapes` of the data decide the format. A resumed run gives its `today` and `commit`."""
    repo = Repo(str(config.model), config.revision, commit=commit)
    if config.revision and repo.local:
        raise InputError(f"--revision is for the Hub, and {config.model} is a folder. Drop it.")
    architecture = load.read_config(repo)
    record = read_record(config.adapter)
    check_family(config, record, family or FAMILIES.get(str(architecture.get("model_type"))))
    family = family or load.built_in_family(repo, architecture)
    stored = load.skeleton(repo, architecture, family)
    chose("model", config.model, f"{architecture.get('model_type')}, {len(stored.layers)} layers")

    stored_quant = load.stored_quant(repo, architecture)
    check_quant(config, stored_quant)
    limit = stored.sizes.positions
    if (config.max_length or 0) > limit:
        raise InputError(f"This model takes at most {limit} tokens. Lower --max-length.")
    decided: Json = {"quant": config.quant or stored_quant}
    if record.get("base_vocab", stored.vocab) != stored.vocab:
        raise InputError(
            f"{config.adapter} was trained on a vocabulary of {record['base_vocab']} rows, and "
            f"{config.model} has {stored.vocab}. Give the --model that it was trained on."
        )

    tokenizer, new_ids, brings_tokenizer = choose_tokenizer(config, repo, record, stored.vocab)
    stops = [token for token in load.stop_ids(repo, architecture) if token < tokenizer.size]
    form = choose_format(config, record, tokenizer, list(shapes), stops, chatting, today, training)
    return Description(
        config=replace(config, **decided),
        repo=repo,
        architecture=architecture,
        family=family,
        stored=stored,
        stored_quant=stored_quant,
        record=record,
        form=form,
        new_ids=new_ids,
        brings_tokenizer=brings_tokenizer,
    )


def check_family(config: Config, record: Json, family: Family | None) -> None:
    needed = record.get("plugins", {}).get("family")
    if needed and (family is None or plugin_name(family) != needed):
        raise InputError(
            f"The adapter in {config.adapter} needs the family {needed!r} that it was trained "
            "with. Use the script that passes that class to minilora.main(family=...). In Python, "
            "give load(family=...)."
        )


def check_quant(config: Config, stored_quant: str) -> None:
    if stored_quant != "none" and config.quant not in (None, stored_quant):
        raise InputError(
            f"{config.model} is stored in {stored_quant}, so it cannot be {config.quant}. "
            f"Use --quant {stored_quant}, or give the unquantised model as --model."
        )
