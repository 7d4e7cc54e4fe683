# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.chat.encode import BLOCK_LENGTH
