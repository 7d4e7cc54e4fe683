# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.chat.built_in import export_settings as portable_settings
from minilora.chat.built_in import export_template as portable_template
