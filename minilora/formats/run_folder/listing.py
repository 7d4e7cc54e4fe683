# SHIM
# ruff: noqa
from minilora.files.folder import results_among
