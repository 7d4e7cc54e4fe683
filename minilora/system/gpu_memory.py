# SHIM
# ruff: noqa
from minilora.system.memory import (
    empty_cache,
    managing_memory,
    memory_in_use,
    peak_memory,
    share_with_the_system,
)
