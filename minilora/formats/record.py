# SHIM
# ruff: noqa
from minilora.files.record import plugin_name, read_record, write_record
