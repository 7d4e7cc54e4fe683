"""Standard output and error, for when their reader goes away: `| head`, or a closed terminal."""

import errno
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from minilora.errors import RunFailed

# A closed pipe, a closed terminal, and a closed pipe on Windows.
NO_READER = (errno.EPIPE, errno.EIO, errno.EINVAL)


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
        except OSError as error:
            self.on_error(error)
        return len(text)

    def flush(self) -> None:
        try:
            self.stream.flush()
        except OSError as error:
            self.on_error(error)

    def drop_unwritten(self) -> None:
        """Python flushes once more as it exits, and a failure then would change the exit status."""
        try:
            self.stream.flush()
        except OSError:
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())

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
    progress = GuardedStream(sys.stderr, lambda error: None)
    try:
        with redirect_stdout(results), redirect_stderr(progress):
            yield
    finally:
        results.drop_unwritten()
        progress.drop_unwritten()
