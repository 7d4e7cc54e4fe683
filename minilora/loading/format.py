# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.run.format import announce_shared, choose_format, row_templates
