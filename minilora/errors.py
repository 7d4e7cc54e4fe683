"""The two kinds of error that reach a user as a message, and never as a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input: exit status 2. The message says what, where, and the remedy."""


class RunFailed(RuntimeError):
    """Good input, but the run could not finish: exit status 1."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """The valid name that a misspelt one most likely meant."""
    return difflib.get_close_matches(name, list(valid), n=1, cutoff=0)[0]
