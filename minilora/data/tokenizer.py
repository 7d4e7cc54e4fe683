# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.chat.tokenizer import Tokenizer, readable
