"""The two kinds of error that reach a user as a message, and never as a traceback."""

import difflib
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """Bad input: exit status 2. The message says what, where, and the remedy."""


class RunFailed(RuntimeError):
    """Good input, but the run could not finish: exit status 1."""


class WriteFailed(RunFailed):
    """The disk did not take a file."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence with a space after it, for a near miss. A far one would only mislead."""
    spellings = {option.strip("-{}").lower(): option for option in valid}
    close = difflib.get_close_matches(name.strip("-{}").lower()[:200], spellings, n=1, cutoff=0.7)
    return f"Did you mean {spellings[close[0]]}? " if close else ""


@contextmanager
def reading(path: Path, remedy: str = "Delete it and fetch it again.") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged file fails in many ways, all with the same remedy
        cause = str(error).partition(". ")[0] or type(error).__name__
        if isinstance(error, pickle.UnpicklingError):
            cause = "it holds something other than plain tensors, which is never run"
        raise InputError(f"{path} is truncated or damaged ({cause}). {remedy}") from None
