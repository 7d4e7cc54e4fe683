"""A command's result that is one file, which must not take the place of a file of the user's."""

from pathlib import Path

from minilora.errors import InputError
from minilora.formats.run_folder.listing import digest, read_listing
from minilora.system.disk import partial_name, write_text


def claim_file(name: str, flag: str, overwrite: bool) -> Path:
    """It is called before the work begins."""
    path = Path(name).expanduser().resolve()
    if not name or (path.exists() and not path.is_file()):
        raise InputError(f"{flag} is {name!r}, which is not a file. Give the name of one.")
    if path.name in read_listing(path.parent).files:
        raise InputError(f"{flag} is {name}, which belongs to a run or a model. Give another name.")
    is_in_use = path.exists() and path.stat().st_size > 0 and not is_as_written(path)
    if is_in_use and not overwrite:
        raise InputError(
            f"{flag} is {name}, which holds something else, or was edited since it was written. "
            "Give another name, or add --overwrite."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_name(record_of(path)).touch()
        partial_name(record_of(path)).unlink()
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Give another {flag}.") from None
    return path


def record_of(path: Path) -> Path:
    """A hidden file beside a result keeps its digest. Once edited, a result is the user's."""
    return path.with_name(f".minilora-{path.name}.sha")


def is_as_written(path: Path) -> bool:
    record = record_of(path)
    return record.is_file() and record.read_bytes() == digest(path).encode()


def write_file(path: Path, text: str) -> None:
    write_text(path, text)
    write_text(record_of(path), digest(path))
