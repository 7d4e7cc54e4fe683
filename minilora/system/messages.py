"""Notes for the user, and each automatic choice with its reason."""

import os
import re
import sys

# A terminal obeys these: controls other than tab and line feed, and those that reorder text.
# It cannot be sent half of a surrogate pair at all.
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with its control characters written out, so that a terminal only shows it."""
    return CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def note(text: str) -> None:
    """Standard output is kept for results. Under torchrun only the first process speaks."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(text), file=sys.stderr, flush=True)


def chose(what: str, value: object, reason: str) -> None:
    note(f"{what:<14}{value} ({reason})")
