# SHIM: `run_of` is to call finish_last_save itself
from pathlib import Path

from minilora.files import unlisted
from minilora.files.folder import finish_last_save


def is_run(folder: Path) -> bool:
    finish_last_save(folder)
    return unlisted.is_run(folder)
