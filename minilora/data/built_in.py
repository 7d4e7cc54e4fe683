# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.chat.built_in import LITERAL, NAMED_FORMATS
from minilora.chat.format import NO_CHAT_FORMAT
