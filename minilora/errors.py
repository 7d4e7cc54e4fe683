"""The two kinds of error that reach a user as a message, and never as a traceback."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad input: exit status 2. The message says what, where, and the remedy."""


class RunFailed(RuntimeError):
    """Good input, but the run could not finish: exit status 1."""


class WriteFailed(RunFailed):
    """The disk did not take a file."""


@contextmanager
def reading(path: Path, remedy: str = "Delete it and fetch it again.") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file fails in many ways, all with the same remedy
        cause = str(error).partition(". ")[0] or type(error).__name__
        if isinstance(error, pickle.UnpicklingError):
            cause = "it holds something other than plain tensors, which is never run"
        raise InputError(f"{path} is truncated or damaged ({cause}). {remedy}") from None
