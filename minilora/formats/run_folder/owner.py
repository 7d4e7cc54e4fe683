"""Every write to a result's folder, and every removal from it.

Only a file that the folder's list shows to be minilora's is ever replaced or removed. A new result
is written aside, noted in the list as incoming, and only then renamed in. So after a crash either
nothing has changed, or the list says how to finish.
"""

import filecmp
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import filelock

from minilora.errors import InputError
from minilora.formats.run_folder import names
from minilora.formats.run_folder.listing import Files, Listing, entries, is_unchanged, read_listing
from minilora.formats.run_folder.switch import is_switched, switch
from minilora.system import disk
from minilora.system.messages import note
from minilora.system.signals import uninterrupted


class NameTaken(InputError):
    """A name that a result needs belongs to something of the user's."""


class Folder:
    """`replaces` is the folder that this one's files move into when they are published."""

    def __init__(self, path: Path, replaces: "Folder | None" = None) -> None:
        self.path = path
        self.replaces = replaces
        self.listing = read_listing(path)

    @property
    def destination(self) -> Path:
        """Where the result ends up, which is the folder that the user named."""
        return (self.replaces or self).path

    def replacement(self) -> "Folder":
        """A folder inside this one, for a run that is to replace this one's result."""
        return Folder(self.path / names.NEXT, replaces=self)

    def owns(self, name: str) -> bool:
        return is_switched(self.path, name) or is_unchanged(self.path, name, self.listing.files)

    def results(self) -> list[str]:
        """minilora's files that are here now, without its hidden records."""
        return [name for name in self.listing.files if not name.startswith(".") and self.owns(name)]

    def is_taken(self, name: str) -> bool:
        if name == names.BEST_RECORD:  # no user's file has this name, whatever the list says
            return False
        return os.path.lexists(self.path / name) and not self.owns(name)

    def require(self, needed: Iterable[str], follow_links: bool = False) -> None:
        """Refuse unless each name is free or ours.

        Files are not moved through a link to a folder: it may lead to another drive or another run.
        """
        for name in needed:
            parent = (self.path / name).parent
            if parent != self.path and os.path.lexists(parent):
                if not parent.is_dir():
                    raise name_taken(parent, "is not a folder")
                if parent.is_symlink() and not follow_links:
                    raise name_taken(parent, "is a link")
            if self.is_taken(name):
                cause = "is not one of minilora's files"
                if name in self.listing.files:
                    cause = "has changed since minilora wrote it"
                raise name_taken(self.path / name, cause)

    def save_listing(self, listing: Listing) -> None:
        disk.write_text(self.path / names.LIST, listing.text())
        self.listing = listing

    def adopt(self, name: str) -> None:
        """List a working file."""
        if name not in self.listing.files or not (self.path / names.LIST).exists():
            self.save_listing(Listing(self.listing.files | {name: None}))

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yields a path to write a working file under. It takes `name` once it is whole."""
        self.require([name], follow_links=True)
        self.adopt(name)  # first, so that no crash leaves a file of ours unlisted
        with disk.replacing(self.path / name) as aside:
            yield aside

    def write(self, name: str, text: str) -> None:
        with self.writing(name) as aside:
            aside.write_text(text, encoding="utf-8", newline="")

    def append(self, name: str, text: str) -> None:
        path = self.path / name
        with disk.write_errors(path), open(path, "a", encoding="utf-8") as file:
            file.write(text)

    @contextmanager
    def adopting(self, pattern: str) -> Iterator[None]:
        """Lists the working files that a library creates inside this block."""
        before = set(self.path.glob(pattern))
        yield
        for file in set(self.path.glob(pattern)) - before:
            self.adopt(file.relative_to(self.path).as_posix())

    @contextmanager
    def staged(self, replacing: Iterable[str] = ()) -> Iterator[Path]:
        """Yields an empty folder. Its files move in together, and those in `replacing` leave."""
        staging = self.path / names.STAGING
        try:
            with disk.write_errors(staging):
                staging.mkdir()
            yield staging
            written = sorted(file for file in staging.rglob("*") if file.is_file())
            new = entries(staging, [file.relative_to(staging).as_posix() for file in written])
            self.move_in(names.STAGING, new, replacing)
        finally:
            if not self.listing.source:  # If it is set, the next command moves them in.
                shutil.rmtree(staging, ignore_errors=True)

    def publish(self) -> None:
        """If this folder is a replacement, make it the result of the one that it replaces."""
        if self.replaces:
            new = {name: digest for name, digest in self.listing.files.items() if self.owns(name)}
            self.replaces.move_in(names.NEXT, new, self.replaces.listing.files)
            self.clear()

    def move_in(self, source: str, new: Files, replacing: Iterable[str]) -> None:
        # A model card is a courtesy, and no reason to refuse the weights that it describes. Nor is
        # an adapter's template for servers.
        optional = [
            name for name in new if PurePosixPath(name).name in (names.CARD, names.TEMPLATE)
        ]
        for name in filter(self.is_taken, optional):
            note(f"{self.path / name} is yours, so it stays and minilora writes none there.")
            del new[name]
        self.require(new)
        leaving = set(replacing)
        staying = {name: old for name, old in self.listing.files.items() if name not in leaving}
        with uninterrupted():
            self.save_listing(Listing(self.listing.files, staying | new, source))
            self.finish_move()

    def finish_move(self) -> None:
        """Carry out what the list notes as incoming. Any part of this can be repeated."""
        source = str(self.listing.source)
        incoming = self.listing.incoming or {}
        arriving = [name for name in incoming if (self.path / source / name).is_file()]
        arriving.sort(key=lambda name: PurePosixPath(name).name in names.ENTRY_FILES)
        leaving = [name for name in self.listing.files if name not in incoming]
        leaving = self.removable(leaving)
        self.require(arriving)
        with disk.write_errors(self.path):
            if self.would_mix(source, arriving, leaving):
                with suppress(OSError):  # a drive without links makes do with the renames below
                    switch(self.path, source, arriving + leaving)
            for name in arriving:
                (self.path / name).parent.mkdir(exist_ok=True)
                (self.path / source / name).replace(self.path / name)
            self.remove(leaving)
            for folder in {(self.path / name).parent for name in arriving}:
                disk.sync(folder)
        shutil.rmtree(self.path / names.LINKS, ignore_errors=True)
        self.save_listing(Listing(incoming))

    def would_mix(self, source: str, arriving: list[str], leaving: list[str]) -> bool:
        """Whether renaming one file at a time would show parts of two results together."""
        if not any((self.path / name).exists() for name in arriving + leaving):
            return False
        # A run's next save differs only in its weights, its card and a hidden record.
        loaded = [name for name in arriving if not is_card(name) and not name.startswith(".")]
        alike, _, _ = filecmp.cmpfiles(self.path, self.path / source, loaded, shallow=False)
        return len(loaded) - len(alike) + len(leaving) > 1

    def removable(self, candidates: Iterable[str]) -> list[str]:
        """Those that are ours, and do not lie behind a link in another folder."""
        root = self.path.resolve()
        here = [name for name in candidates if (root / name).parent.resolve().is_relative_to(root)]
        return [name for name in here if self.owns(name)]

    def remove(self, own: list[str]) -> None:
        for name in own:
            (self.path / name).unlink()
        for subfolder in {(self.path / name).parent for name in own} - {self.path}:
            with suppress(OSError):  # it stays if the user keeps something in it
                subfolder.rmdir()

    def clear(self) -> None:
        """Remove all of minilora's files, and then the list."""
        with disk.write_errors(self.path):
            # The checkpoint goes first, so that it never outlives the rest of its run.
            listed = sorted(self.listing.files, key=lambda name: name != names.CHECKPOINT)
            self.remove(self.removable(listed))
            (self.path / names.LIST).unlink(missing_ok=True)
        self.listing = Listing()
        if self.replaces:
            for emptied in [*self.path.glob("*/"), self.path]:
                with suppress(OSError):
                    emptied.rmdir()

    def recover(self) -> None:
        """Finish a move that a crash cut short, and drop files that were only half written."""
        for name in (names.STAGING, names.NEXT, names.LINKS):
            if (self.path / name).is_symlink():
                raise name_taken(self.path / name, "is a link")
        if self.listing.source and (self.path / self.listing.source).is_dir():
            note(f"The last save in {self.path} was cut short, so it is completed now.")
            self.finish_move()
        elif self.listing.source:  # the new files were deleted, so the old ones remain the result
            self.save_listing(Listing(self.listing.files))
        shutil.rmtree(self.path / names.STAGING, ignore_errors=True)
        for name in (names.LIST, *names.WORKING_FILES):
            with suppress(OSError):
                disk.partial_name(self.path / name).unlink()


def is_card(name: str) -> bool:
    return PurePosixPath(name).name == names.CARD


def name_taken(path: Path, cause: str) -> NameTaken:
    return NameTaken(f"{path} {cause}, and the result needs its name. Rename it or move it away.")


def make_numbered(first: Path) -> Path:
    """Create `first`, or `first-2` and so on. Of two processes, only one can create each."""
    numbered = (Path(f"{first}-{number}") for number in itertools.count(2))
    path = first
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            path = next(numbered)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    # The system drops this kind of lock when its process dies. A "soft" one would outlive it.
    lock = filelock.FileLock(folder / names.LOCK, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait, or choose another --output."
        ) from None
    except OSError:
        note("This drive has no file locks, so take care to start only one run in this folder.")
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / names.LOCK).unlink()
        lock.release()


@contextmanager
def hold(path: Path, new: bool = False) -> Iterator[Folder]:
    """The folder, for this process alone. With `new`, one that nobody has used before."""
    missing = [parent for parent in path.parents if not os.path.exists(parent)]
    created = new or not os.path.exists(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if new:
            path = make_numbered(path)
        path.mkdir(exist_ok=True)
        (path / names.LOCK).touch()
    except OSError as error:
        raise InputError(
            f"Cannot write to {path}: {error.strerror}. Choose another --output."
        ) from None
    try:
        with locked(path):
            folder = Folder(path)
            folder.recover()
            replacement = folder.replacement()
            replacement.recover()
            if not replacement.results():  # a crash can leave its empty folders behind
                replacement.clear()
            yield folder
    finally:
        with suppress(OSError):  # a refused command leaves no empty folder behind
            if created:
                for empty in [path, *missing]:
                    empty.rmdir()
