# SHIM
# ruff: noqa
from minilora.files.folder import claim_file, write_file
