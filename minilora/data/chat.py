# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.chat.format import Format

Format.wording = property(lambda self: self)
