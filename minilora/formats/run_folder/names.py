# SHIM
# ruff: noqa
from minilora.files.names import *
