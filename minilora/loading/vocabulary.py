"""Which tokenizer a model gets, and which of its tokens are new to the base."""

import re
from typing import NamedTuple

from minilora.data.built_in import template_file
from minilora.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from minilora.errors import InputError
from minilora.options.config import Config
from minilora.system.disk import Json
from minilora.system.hub import Repo
from minilora.system.messages import chose, note


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    new_ids: range
    differs_from_base: bool


def choose_tokenizer(config: Config, repo: Repo, record: Json, model_vocab: int) -> Vocabulary:
    other = other_source(config, record)
    tokenizer = load_tokenizer(other or repo)
    if other is None and not config.add_tokens:
        return Vocabulary(tokenizer, range(0), differs_from_base=False)
    base_size = tokenizer.size if other is None else size_of_base_tokenizer(repo, tokenizer)
    known = min(model_vocab, base_size or model_vocab)
    is_ours = bool(record) and not config.tokenizer  # Then this was done when it was saved.
    if not is_ours:
        tokenizer = with_sayable_tokens(tokenizer, config, known)
    elif other:  # The template file beside it is for servers, and holds the adapter's whole format.
        tokenizer.chat_template = other.json("tokenizer_config.json").get("chat_template")
    if config.add_tokens:
        tokenizer = with_added_tokens(tokenizer, config)
    return Vocabulary(tokenizer, range(known, tokenizer.size), differs_from_base=True)


def other_source(config: Config, record: Json) -> Repo | None:
    """Where the tokenizer comes from, unless it is the model's own."""
    if config.tokenizer:
        chose("tokenizer", config.tokenizer, "set by --tokenizer")
        return Repo(config.tokenizer)
    if not config.adapter or not has_tokenizer(Repo(config.adapter)):
        return None
    if record.get("brings_tokenizer", True):
        chose("tokenizer", config.adapter, "the adapter brings its own")
        return Repo(config.adapter)
    reason = f"the adapter was trained with it, not with the one in {config.adapter}"
    chose("tokenizer", "the model's", reason)
    return None


def size_of_base_tokenizer(repo: Repo, replacement: Tokenizer) -> int | None:
    try:
        own = load_tokenizer(repo)
    except InputError:  # That it is unusable may be the very reason why another is given.
        return None
    new_vocab = replacement.vocab
    moved = sum(new_vocab.get(token) != number for token, number in own.vocab.items())
    if moved:
        note(f"Warning: {moved:,} of the model's tokens have other ids in this one.")
    return own.size


def template_text(tokenizer: Tokenizer, config: Config) -> str:
    return template_file(config.chat_template) or tokenizer.chat_template or ""


def with_sayable_tokens(tokenizer: Tokenizer, config: Config, first_new_id: int) -> Tokenizer:
    """A new special token that is no part of the format was added for the rows to use."""
    structure = template_text(tokenizer, config) + " ".join(tokenizer.roles.values())
    tokens = []
    for token, number in tokenizer.special.items():
        # A template may put a token together from the name of a role.
        names_a_role = re.search("system|user|assistant", token, re.IGNORECASE)
        if number >= first_new_id and token not in structure and not names_a_role:
            tokens.append(token)
    if not tokens:
        return tokenizer
    chose("new tokens", " ".join(tokens), "the format does not use them, so a turn may say them")
    return tokenizer.with_ordinary(tokens)


def with_added_tokens(tokenizer: Tokenizer, config: Config) -> Tokenizer:
    # A token that the chat template writes is structure, so no turn may forge it.
    template = template_text(tokenizer, config)
    special = [token for token in config.add_tokens if token in template]
    old = [token for token in config.add_tokens if tokenizer.core.token_to_id(token) is not None]
    if old:
        note(f"Not new, so they keep their ids and rows: {' '.join(old)}")
    return tokenizer.extended(config.add_tokens, special)
