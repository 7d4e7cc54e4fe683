# SHIM
# ruff: noqa
from minilora.files.folder import Folder, NameTaken
