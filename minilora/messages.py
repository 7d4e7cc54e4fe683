"""What minilora says to its user: refusals, failures, and choices with their reasons."""

import difflib
import os
import sys
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input: exit status 2. The message says what, where, and the remedy."""


class RunFailed(RuntimeError):
    """Good input, but the run could not finish: exit status 1."""


def nearest(name: str, valid: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(valid), n=1, cutoff=0)[0]


def note(text: str) -> None:
    """Standard output is kept for results. Under torchrun only the first process speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)


def chose(what: str, value: object, reason: str) -> None:
    note(f"{what:<14}{value} ({reason})")
