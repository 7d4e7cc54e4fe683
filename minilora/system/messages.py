# SHIM
# ruff: noqa
from minilora.system.terminal import chose, note, printable
