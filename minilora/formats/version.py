# SHIM
# ruff: noqa
from minilora.files.record import FORMAT_VERSION, check_version
from minilora.options.toml_file import migrated
