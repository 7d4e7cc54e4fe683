# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from pathlib import Path

from minilora.run import format


def choose_tokenizer(config, repo, record, vocab):
    return format.choose_tokenizer(config, repo.folder, record, vocab)
