# SHIM
# ruff: noqa
from minilora.files.unlisted import is_run
