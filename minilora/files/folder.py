"""Every write to a result's folder, and every removal from it.

Two rules keep a user's files safe, and let a command be killed at any point:

1. A hidden list names the files that minilora wrote. No other is ever replaced or removed.
2. A new result is written aside, noted in the list as incoming, and only then moved in. The file
   that makes a folder loadable leaves first and arrives last, so nobody loads parts of two
   results. If the move is cut short, the next command finishes it from the list.
"""

import fnmatch
import hashlib
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath, PureWindowsPath

import filelock

from minilora.errors import InputError, reading
from minilora.files import names
from minilora.files.record import FORMAT_VERSION, check_version
from minilora.files.unlisted import PREDICTIONS, has_mark, is_marked, recognise
from minilora.system import disk
from minilora.system.terminal import chose, note, uninterrupted

# Each file's path inside the folder, and its digest. A working file has no digest.
Files = dict[str, str | None]

SAMPLES = 256
SAMPLE_BYTES = 2**14


class NameTaken(InputError):
    """A name that a result needs belongs to something of the user's."""


def is_working_file(name: str) -> bool:
    return name in names.WORKING_FILES or PurePath(name).match(names.EVENTS)


def is_entry_file(name: str) -> bool:
    return PurePath(name).name in names.ENTRY_FILES


def digest(file: Path) -> str:
    """It covers a file of up to 4 MiB whole, and a larger one in evenly spaced samples."""
    if file.name == "adapter_config.json":
        with suppress(ValueError, TypeError):
            # Users correct where the base lies when they move or share it, so that is left out.
            settings = json.loads(file.read_bytes())
            settings |= {"base_model_name_or_path": None, "revision": None}
            return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    size = file.stat().st_size
    hasher = hashlib.sha256(b"%d" % size)
    with open(file, "rb") as stream:
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            stream.seek(offset)
            hasher.update(stream.read(SAMPLE_BYTES))
    return hasher.hexdigest()


def digests(folder: Path, files: Iterable[str]) -> Files:
    present = [name for name in files if (folder / name).is_file()]
    return {name: None if is_working_file(name) else digest(folder / name) for name in present}


def read_list(folder: Path) -> tuple[Files, Files, str | None]:
    """The folder's files and, during a move, its files to be and the subfolder where they wait."""
    path = folder / names.LIST
    if not path.is_file():
        return files_without_a_list(folder.resolve()), {}, None
    with reading(path, "Delete it: runs and adapters are recognised without it."):
        stored = json.loads(path.read_bytes())
        version, files, source = stored["format_version"], stored["files"], stored["source"]
        incoming = stored["incoming"] or {}
        # A list may have been downloaded. Windows' paths know both separators, and drives.
        paths = map(PureWindowsPath, files | incoming)
        leads_out = any(name.anchor or ".." in name.parts for name in paths)
        if leads_out or source not in (None, names.STAGING, names.NEXT):
            raise ValueError("it names a place outside its folder")
    check_version(version, path)
    return files, incoming, source


def files_without_a_list(folder: Path) -> Files:
    """A run lists the files of its best/. Any other folder is judged by what it holds."""
    in_run = Folder(folder.parent).files if folder.name == names.BEST else {}
    in_best = {
        name.removeprefix("best/"): in_run[name] for name in in_run if name.startswith("best/")
    }
    return in_best or digests(folder, recognise(folder))


class Folder:
    """`replaces` is the folder that this one's files move into when they are published."""

    def __init__(self, path: Path, replaces: "Folder | None" = None) -> None:
        self.path = path
        self.replaces = replaces
        self.destination = (replaces or self).path  # the folder that the user named
        self.files, self.incoming, self.source = read_list(path)

    def replacement(self) -> "Folder":
        """A folder inside this one, for a run that is to replace this one's result."""
        return Folder(self.path / names.NEXT, replaces=self)

    def owns(self, name: str) -> bool:
        """Whether `name` is listed and still what minilora wrote. Once edited, it is the user's."""
        file = self.path / name
        with suppress(OSError):
            if file.is_symlink() and names.LINKS in os.readlink(file):
                return True
            if name in self.files:
                is_working = is_working_file(name)
                return (
                    is_marked(self.path, name) if is_working else digest(file) == self.files[name]
                )
        return False

    def results(self) -> list[str]:
        """minilora's files that are here now, without its hidden record."""
        return [name for name in self.files if name != names.BEST_RECORD and self.owns(name)]

    def is_taken(self, name: str) -> bool:
        is_there = name != names.BEST_RECORD and os.path.lexists(self.path / name)
        return is_there and not self.owns(name)

    def require(self, needed: Iterable[str], follow_links: bool = False) -> None:
        """Refuse unless each name is free or ours.

        Files are not moved through a link to a folder: it may lead to another drive or another run.
        """
        for name in needed:
            file = self.path / name
            is_link = file.parent.is_symlink() and not follow_links
            if "/" in name and (is_link or file.parent.is_file()):
                raise NameTaken(f"{file.parent} is not a plain folder. Rename it or move it away.")
            if self.is_taken(name):
                raise NameTaken(
                    f"{file} is not one of minilora's files, or has changed since it was written. "
                    "The result needs its name, so rename it or move it away."
                )

    def check_names(self, weights: Sequence[str], best: bool, events: bool) -> None:
        """Refuse now, and not after hours of training, if a name that the run needs is taken."""
        working = [*names.WORKING_FILES, names.EVENTS] if events else names.WORKING_FILES
        moved = [*weights, *(f"best/{name}" for name in weights if best)]
        self.require(working, follow_links=True)
        self.require(moved)
        if self.replaces:
            self.replaces.require([*moved, *working])

    def save_list(self, files: Files, incoming: Files, source: str | None = None) -> None:
        stored = {"files": files, "incoming": incoming, "source": source}
        disk.write_json(self.path / names.LIST, {"format_version": FORMAT_VERSION} | stored)
        self.files, self.incoming, self.source = files, incoming, source

    def adopt(self, name: str) -> None:
        """List a working file."""
        if name not in self.files:
            self.save_list(self.files | {name: None}, {})

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write a working file under. It takes `name` once it is whole."""
        self.require([name], follow_links=True)
        self.adopt(name)  # first, so that no crash leaves a file of ours unlisted
        with disk.replacing(self.path / name) as aside:
            yield aside

    def write(self, name: str, text: str) -> None:
        with self.writing(name) as aside:
            aside.write_bytes(text.encode())

    def append(self, name: str, text: str) -> None:
        path = self.path / name
        with disk.write_errors(path), open(path, "a", encoding="utf-8") as file:
            file.write(text)

    @contextmanager
    def adopting(self, pattern: str) -> Iterator[None]:
        """Lists the working files that a library creates inside this block."""
        before = matching(self.path, pattern)
        yield
        for name in matching(self.path, pattern) - before:
            self.adopt(name)

    @contextmanager
    def staged(self, replacing: Collection[str] = ()) -> Iterator[Path]:
        """Yields an empty folder. Its files move in together, and those in `replacing` leave."""
        staging = self.path / names.STAGING
        try:
            with disk.write_errors(staging):
                staging.mkdir()
            yield staging
            self.move_in(names.STAGING, sorted(matching(staging, "**/*")), replacing)
        finally:
            if not self.source:  # If it is set, the next command moves them in.
                shutil.rmtree(staging, ignore_errors=True)

    def publish(self) -> None:
        """If this folder is a replacement, make it the result of the one that it replaces."""
        if self.replaces:
            self.replaces.move_in(names.NEXT, filter(self.owns, self.files), self.replaces.files)
            self.clear()

    def move_in(self, source: str, written: Iterable[str], replacing: Collection[str]) -> None:
        new = digests(self.path / source, written)
        for name in list(filter(self.is_taken, new)):
            # A card, or an adapter's template for servers, is no reason to refuse the weights.
            if name.endswith((names.CARD, names.TEMPLATE)):
                note(f"{self.path / name} is yours, so it stays and minilora writes none there.")
                (self.path / source / name).unlink()
                del new[name]
        self.require(new)
        staying = {name: self.files[name] for name in self.files if name not in replacing}
        with uninterrupted():
            self.save_list(self.files, staying | new, source)
            self.finish_move(self.path / source)

    def finish_move(self, source: Path) -> None:
        """Carry out what the list notes as incoming. Any part of this can be repeated."""
        arriving = [name for name in self.incoming if (source / name).is_file()]
        leaving = self.files.keys() - self.incoming
        self.require(arriving)
        self.remove([*leaving, *filter(is_entry_file, arriving)])
        for name in sorted(arriving, key=is_entry_file):
            file = self.path / name
            with disk.write_errors(file):
                file.parent.mkdir(exist_ok=True)
                (source / name).replace(file)
                disk.sync(file.parent)
        self.save_list(self.incoming, {})

    def remove(self, candidates: Iterable[str]) -> None:
        """Removes those that are ours, and do not lie behind a link in another folder."""
        root = self.path.resolve()
        for name in sorted(candidates, key=is_entry_file, reverse=True):
            file = root / name
            if file.parent.resolve() != file.parent:
                continue
            if self.owns(name):
                with disk.write_errors(file):
                    file.unlink()
            with suppress(OSError):  # A subfolder goes with its last file.
                file.parent.rmdir()

    def clear(self) -> None:
        """Remove all of minilora's files, then the list, and the folder if that empties it."""
        self.remove(self.files)
        self.files = {}
        with suppress(OSError):
            (self.path / names.LIST).unlink(missing_ok=True)
            self.path.rmdir()

    def recover(self) -> None:
        """Finish a move that a crash cut short, and drop files that were only half written."""
        for name in (names.STAGING, names.NEXT):
            if (self.path / name).is_symlink():
                raise NameTaken(f"{self.path / name} is a link. Move it away.")
        if self.source and (self.path / self.source).is_dir():
            note(f"The last save in {self.path} was cut short, so it is completed now.")
            self.finish_move(self.path / self.source)
        elif self.source:  # The new files were deleted, so the old ones remain the result.
            self.save_list(self.files, {})
        for name in (names.STAGING, names.LINKS):
            shutil.rmtree(self.path / name, ignore_errors=True)
        with suppress(OSError):
            disk.partial_name(self.path / names.CHECKPOINT).unlink()


def matching(folder: Path, pattern: str) -> set[str]:
    return {file.relative_to(folder).as_posix() for file in folder.glob(pattern)}


@contextmanager
def hold(path: Path) -> Iterator[Folder]:
    """The folder, for this process alone, with what a crash left in it put right."""
    missing = [place for place in (path, *path.parents) if not os.path.exists(place)]
    lock_file = path / names.LOCK
    # The system drops this kind of lock when its process dies. A "soft" one would outlive it.
    lock = filelock.FileLock(lock_file, blocking=False, fallback_to_soft=False)
    make_file(lock_file, "--output")
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {path}. Wait, or choose another folder."
        ) from None
    except OSError:
        note("This drive has no file locks, so take care to start only one run in this folder.")
    try:
        folder = Folder(path)
        folder.recover()
        folder.replacement().recover()
        yield folder
    finally:
        with suppress(OSError):
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for place in missing:  # A refused command leaves no empty folder behind.
                place.rmdir()


def make_file(path: Path, flag: str) -> None:
    """Shows, before any work is done, that the folder can be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError as error:
        raise InputError(
            f"Cannot write to {path.parent}: {error.strerror}. Give another {flag}."
        ) from None


def finish_last_save(name: str | Path) -> None:
    """For a command that is about to read a folder, which may be the best/ of a run."""
    path = Path(name).expanduser().resolve()
    for folder in (path.parent, path):
        if has_mark(folder / names.LIST, '"source": "'):
            with hold(folder):
                pass


@contextmanager
def claim(
    output: str,
    reads: Iterable[str | None],
    overwrite: bool,
    resume: bool = False,
    merging: bool = False,
) -> Iterator[Folder]:
    """Holds the folder `output`, if the command may write there. `reads` must stay as they are."""
    path = Path(output).expanduser()
    for source in reads:
        for part in ("", names.BEST, names.NEXT, f"{names.NEXT}/best"):
            if source and Path(source) == path.resolve() / part:
                raise InputError(f"--output {path} would replace {source}. Choose another folder.")
    finish_last_save(path / names.BEST)  # Another command may have had that as its output.
    with hold(path) as folder:
        unfinished = folder.replacement().results()
        earlier = folder.results() or unfinished
        has_weights = any(path.glob("model.safetensors*")) or any(path.glob("pytorch_model.bin*"))
        if not earlier and has_weights and (path / "config.json").exists():
            raise InputError(
                f"{path} holds a model, with no list to show that minilora wrote it, so it is "
                "never replaced. Choose another --output, or remove it yourself."
            )
        if merging and earlier and (unfinished or not is_merge(folder)):
            raise InputError(
                f"{path} holds a run or an adapter, and a merge replaces only an earlier merge. "
                "Choose another --output."
            )
        if earlier and not resume:
            if not overwrite:
                raise InputError(
                    f"{path} holds earlier results ({earlier[0]}). Choose another --output, or "
                    "add --overwrite to replace them. To go on with a run, use train --resume."
                )
            # Weights that the user has put in place of ours still need the files around them.
            folder.require(fnmatch.filter(folder.files, "*.safetensors"))
        yield folder


def is_merge(folder: Folder) -> bool:
    """The best/ of a full fine-tune is a model too, but it has no list of its own."""
    has_list = (folder.path / names.LIST).exists()
    return has_list and "config.json" in folder.files and names.SETTINGS not in folder.files


def unfinished_run(output: Path) -> Path:
    """Where the run that --resume takes up lies: one that is to replace `output`, if there is."""
    return output / names.NEXT if (output / names.NEXT / names.SETTINGS).is_file() else output


@contextmanager
def claim_run(
    output: str | None, reads: Sequence[str | None], overwrite: bool, resume: bool
) -> Iterator[Folder]:
    """Yields the folder that a run writes in. The first of `reads` is its model."""
    if not output:
        output = f"runs/{Path(str(reads[0])).name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
        while os.path.exists(output):  # Another run began in the same second.
            output += "-2"
    with claim(output, reads, overwrite, resume) as folder:
        if unfinished_run(folder.path) != folder.path or (folder.results() and not resume):
            # It works beside the earlier result, so that a run that fails costs nothing.
            folder = folder.replacement()
            reason = "this run replaces the earlier result when it ends; to give it up, delete it"
            chose("writing in", folder.path, reason)
        yield folder


@contextmanager
def replacing_result(
    output: str,
    reads: Iterable[str | None],
    overwrite: bool,
    needs: Iterable[str],
    merging: bool = False,
) -> Iterator[Path]:
    """Yields an empty folder, whose files then become the one result in `output`."""
    with claim(output, reads, overwrite, merging=merging) as folder:
        folder.require(needs)
        with folder.staged(replacing=folder.files) as staging:
            yield staging
        folder.replacement().clear()  # A later --resume would let it replace this result.


def results_among(files: Iterable[Path]) -> set[Path]:
    """Those of `files` that belong to a run, an adapter or a merge, or that `evaluate` wrote."""
    files = set(files)
    marks = (names.LIST, names.SETTINGS, names.RECORD)
    results = {file for file in files if has_mark(file, PREDICTIONS)}
    for path in {file.parent for file in files if file.name in marks}:
        listed, incoming, _ = read_list(path)
        results.update(path / name for name in [*listed, *incoming, names.LIST])
        results.update(path.glob("wandb/**/*"))  # what --report-to wandb leaves
    return results & files


def claim_file(name: str, flag: str, overwrite: bool) -> Path:
    """For a result that is one file. It is called before the work begins."""
    path = Path(name).expanduser().resolve()
    exists = path.exists()
    if (exists and not path.is_file()) or path.name in Folder(path.parent).files:
        raise InputError(
            f"{flag} is {name!r}, which is not a file, or belongs to a run or a model. "
            "Give another name."
        )
    is_in_use = exists and path.stat().st_size and not has_mark(digest_file(path), digest(path))
    if is_in_use and not overwrite:
        raise InputError(
            f"{flag} is {name}, which holds something else, or was edited since it was written. "
            "Give another name, or add --overwrite."
        )
    trial = disk.partial_name(digest_file(path))
    make_file(trial, flag)
    trial.unlink()
    return path


def digest_file(path: Path) -> Path:
    """A hidden file beside a result keeps its digest. Once edited, a result is the user's."""
    return path.with_name(f".minilora-{path.name}.sha")


def write_file(path: Path, text: str) -> None:
    disk.write_text(path, text)
    disk.write_text(digest_file(path), digest(path))
