# SHIM: the whole file
# ruff: noqa
# mypy: ignore-errors
from minilora.data.rows import listed
