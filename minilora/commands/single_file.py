"""A command's result that is one file, which must not take the place of a file of the user's."""

import re
from pathlib import Path

from minilora.errors import InputError
from minilora.formats.run_folder.listing import read_listing
from minilora.formats.run_folder.unlisted import holds
from minilora.system.disk import partial_name


def claim_file(name: str, flag: str, written: re.Pattern[str], overwrite: bool) -> Path:
    """It is called before the work begins. `written` matches an earlier result of this kind."""
    path = Path(name).expanduser().resolve()
    if not name or (path.exists() and not path.is_file()):
        raise InputError(f"{flag} is {name!r}, which is not a file. Give the name of one.")
    if path.name in read_listing(path.parent).files:
        raise InputError(f"{flag} is {name}, which belongs to a run or a model. Give another name.")
    is_in_use = path.exists() and path.stat().st_size > 0 and not holds(path, written)
    if is_in_use and not overwrite:
        raise InputError(
            f"{flag} is {name}, which holds something else. Give another name, or add --overwrite."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_name(path).touch()
        partial_name(path).unlink()
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Give another {flag}.") from None
    return path
