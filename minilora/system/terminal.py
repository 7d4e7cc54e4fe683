"""What passes between a command and its terminal: notes, the output streams, and stop signals."""

import difflib
import errno
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, TextIO

from minilora.errors import RunFailed

# A terminal obeys these: controls other than tab and line feed, and those that reorder text.
# It cannot be sent half of a surrogate pair at all.
CONTROL = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
# A closed pipe, a closed terminal, and a closed pipe on Windows.
NO_READER = (errno.EPIPE, errno.EIO, errno.EINVAL)

# While a user's script with plug-ins runs a command: the flags that it took for itself.
script_flags: ContextVar[list[str] | None] = ContextVar("script_flags", default=None)


def printable(text: str) -> str:
    """`text` with its control characters written out, so that a terminal only shows it."""
    return re.sub(CONTROL, lambda found: repr(found[0])[1:-1], text)


def note(text: str) -> None:
    """Standard output is kept for results. Under torchrun only the first process speaks."""
    if os.getenv("RANK", "0") == "0":
        print(printable(text), file=sys.stderr, flush=True)


def chose(what: str, value: object, reason: str) -> None:
    """Tells of an automatic choice."""
    note(f"{what:<14}{value} ({reason})")


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence with a space after it, for a near miss. A far one would only mislead."""
    close = difflib.get_close_matches(name.lower()[:200], valid, cutoff=0.75)
    return f"Did you mean {close[0]}? " if close else ""


def command_line(name: str, *arguments: object) -> str:
    """A command to paste, which starts minilora in the way in which this one was started."""
    python = sys.executable.removeprefix(os.getcwd() + os.sep)
    beside = Path(sys.argv[0]).parent / f"{name}.py"
    own_flags = script_flags.get()
    program: list[object] = ["minilora", name]
    if own_flags is not None:
        program = [python, sys.argv[0], name, *own_flags]
    elif beside.parent.name == "scripts" and beside.exists():
        program = [python, beside]
    return shlex.join(map(str, [*program, *arguments]))


class ReaderGone(Exception):
    """Nobody reads the results of a command that only prints, so it can stop."""


class GuardedStream:
    """Hands each failed write to `on_error`, whoever made it: we, a progress bar or a library."""

    def __init__(self, stream: TextIO | None, on_error: Callable[[OSError], None]) -> None:
        # A stream that was closed from the start, as by `2>&-`, is None.
        self.stream = stream or open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
        self.on_error = on_error

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            # Python flushes once more as it exits, and a failure then would change the exit status.
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            self.on_error(error)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def guarded_streams(writes_files: bool) -> Iterator[None]:
    """Lost progress never stops a command. Nor does a lost reader, if the result is in files."""

    def result_failed(error: OSError) -> None:
        if error.errno not in NO_READER:
            raise RunFailed(f"Could not print the result: {error}. Send it somewhere else.")
        if not writes_files:
            raise ReaderGone

    results = GuardedStream(sys.stdout, result_failed)
    progress = GuardedStream(sys.stderr, lambda _: None)
    # ReaderGone is as after `| head`, which has all that it wanted.
    with redirect_stdout(results), redirect_stderr(progress), suppress(ReaderGone):
        yield


@contextmanager
def handling(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Ctrl-C, SIGTERM and a closed terminal (SIGHUP) all ask a command to stop."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    # Windows has no SIGHUP, and `nohup` ignores it precisely so that the run goes on.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    with ExitStack() as stack:
        with suppress(ValueError):  # Python lets only the main thread handle signals.
            for number in numbers:
                if signal.getsignal(number) is not None:  # One set from C could not be put back.
                    stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def interruptible() -> AbstractContextManager[None]:
    """Every stop signal raises KeyboardInterrupt, so that half-written files are cleared away."""
    return handling(signal.default_int_handler)


def ignoring_signals() -> AbstractContextManager[None]:
    """For the last save of a run, which is about to stop anyway."""
    return handling(lambda *_: None)


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Yields the signals so far, so that a step can finish first. A second Ctrl-C stops at once."""
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        if received and number == signal.SIGINT:
            raise KeyboardInterrupt
        received.append(number)

    with handling(handle):
        yield received


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Signals wait until this block ends, however many there are."""
    waiting: list[int] = []
    try:
        with handling(lambda number, _: waiting.append(number)):
            yield
    finally:
        for number in waiting:
            signal.raise_signal(number)
