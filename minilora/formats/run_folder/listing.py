"""The list of the files that minilora wrote in a folder. Nothing here changes a file."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

from minilora.formats.run_folder import names
from minilora.formats.run_folder.unlisted import PREDICTIONS, holds, is_marked, recognise
from minilora.formats.version import FORMAT_VERSION, check_version
from minilora.system.disk import reading

SAMPLES = 256
SAMPLE_BYTES = 2**14

# Each file's path inside the folder, and its digest. A working file has no digest.
Files = dict[str, str | None]


@dataclass(frozen=True)
class Listing:
    files: Files = field(default_factory=dict)
    # While a new result is moved in: the list as it will be, and where the new files wait.
    incoming: Files | None = None
    source: str | None = None

    def text(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=2) + "\n"


def is_working_file(name: str) -> bool:
    return name in names.WORKING_FILES or PurePosixPath(name).match(names.EVENTS)


def digest(file: Path) -> str:
    """It covers a file of up to 4 MiB whole, and a larger one in evenly spaced samples."""
    if file.name == "adapter_config.json":
        return adapter_digest(file)
    size = file.stat().st_size
    stride = max(SAMPLE_BYTES, size // SAMPLES)
    hasher = hashlib.sha256(str(size).encode())
    with open(file, "rb") as stream:
        for offset in range(0, size, stride):
            stream.seek(offset)
            hasher.update(stream.read(SAMPLE_BYTES))
    return hasher.hexdigest()


def adapter_digest(file: Path) -> str:
    """Leaves out where the base lies, which users correct by hand when they move or share it."""
    content = file.read_bytes()
    with suppress(ValueError, TypeError):
        settings = json.loads(content) | {"base_model_name_or_path": None, "revision": None}
        content = json.dumps(settings, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def entries(folder: Path, files: Iterable[str]) -> Files:
    return {name: None if is_working_file(name) else digest(folder / name) for name in files}


def is_unchanged(folder: Path, name: str, files: Files) -> bool:
    """Whether `name` is listed and still what minilora wrote. Once edited, it is the user's."""
    file = folder / name
    if name not in files or not file.is_file():
        return False
    if is_working_file(name):
        return is_marked(folder, name)
    try:
        return digest(file) == files[name]
    except OSError:
        return False


def read_listing(folder: Path) -> Listing:
    path = folder / names.LIST
    if not path.is_file():
        return Listing(files_without_a_list(folder))
    remedy = "Delete it: runs and adapters are recognised without it."
    with reading(path, remedy):
        stored = json.loads(path.read_bytes())
        version = stored.pop("format_version")
    check_version(version, path)
    with reading(path, remedy):
        listing = Listing(**stored)
        check_paths(listing)
    return listing


def check_paths(listing: Listing) -> None:
    """A list may have been downloaded, so it must not reach outside its folder."""
    if listing.source not in (None, names.STAGING, names.NEXT):
        raise ValueError(f"it names the folder {listing.source!r}")
    for name in listing.files | (listing.incoming or {}):
        path = PureWindowsPath(name)  # which knows both kinds of separator, and drives
        if path.anchor or ".." in path.parts or not path.parts:
            raise ValueError(f"it names the file {name!r}")


def files_without_a_list(folder: Path) -> Files:
    """A run lists the files of its best/. Any other folder is judged by what it holds."""
    folder = folder.resolve()
    if folder.name == names.BEST:
        in_run = read_listing(folder.parent).files
        prefix = f"{names.BEST}/"
        inside = [name for name in in_run if name.startswith(prefix)]
        if inside:
            return {name.removeprefix(prefix): in_run[name] for name in inside}
    return entries(folder, recognise(folder))


def results_among(files: Iterable[Path]) -> set[Path]:
    """Those of `files` that belong to a run, an adapter or a merge, or that `evaluate` wrote."""
    files = set(files)
    marks = (names.LIST, names.SETTINGS, names.RECORD)
    results = {file for file in files if holds(file, PREDICTIONS)}
    for folder in {file.parent for file in files if file.name in marks}:
        listing = read_listing(folder)
        listed = listing.files | (listing.incoming or {})
        results.update(folder / name for name in (*listed, names.LIST))
        if names.SETTINGS in listed or (folder / names.NEXT).is_dir():
            results.update((folder / "wandb").rglob("*"))  # what --report-to wandb leaves
    return results & files
