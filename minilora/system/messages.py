"""Notes for the user, and each automatic choice with its reason."""

import os
import sys


def note(text: str) -> None:
    """Standard output is kept for results. Under torchrun only the first process speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)


def chose(what: str, value: object, reason: str) -> None:
    note(f"{what:<14}{value} ({reason})")
