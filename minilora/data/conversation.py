# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.chat.conversation import Conversation, Shared, Turn
