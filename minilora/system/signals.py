# SHIM
# ruff: noqa
from minilora.system.terminal import (
    catching_signals,
    ignoring_signals,
    interruptible,
    uninterrupted,
)
