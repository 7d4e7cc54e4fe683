"""The regular expressions in an adapter's config. An adapter may come from anyone."""

import math
import re
import time
from collections.abc import Sequence

import regex

from minilora.errors import InputError

MAX_LENGTH = 10_000  # characters in one pattern
MAX_REPEATS = 10_000  # the product of its counts, as in a{100}; they are unrolled in memory
MAX_SECONDS = 2.0  # for all the patterns of one setting
PLAIN_PATH = re.compile(r"[\w.]+")


class BadPattern(InputError):
    """The fault is the adapter's own, whichever model it is given."""


def first_matches(
    setting: str, patterns: Sequence[str], paths: Sequence[str], form: str = "{}"
) -> dict[str, str]:
    """For each path that matches any, the first pattern that it matches when put into `form`."""
    found: dict[str, str] = {}
    deadline = time.process_time() + MAX_SECONDS
    for pattern in patterns:
        check_size(setting, pattern)
        # A config may list a thousand plain paths. Few of ours can end as one of those does.
        ending = pattern.rpartition(".")[2] if PLAIN_PATH.fullmatch(pattern) else ""
        try:
            compiled = regex.compile(form.format(pattern))
            for path in paths:
                if path not in found and path.endswith(ending):
                    seconds = max(deadline - time.process_time(), 0)
                    if compiled.fullmatch(path, timeout=seconds):
                        found[path] = pattern
        except TimeoutError:
            raise refusal(setting, pattern, f"takes over {MAX_SECONDS:g} seconds") from None
        except (regex.error, RecursionError, ValueError, KeyError) as error:
            raise refusal(setting, pattern, f"is no regular expression ({error})") from None
    return found


def check_size(setting: str, pattern: str) -> None:
    if len(pattern) > MAX_LENGTH:
        raise refusal(setting, pattern, f"is longer than {MAX_LENGTH:,} characters")
    counts = [int(digits[:9]) or 1 for digits in re.findall(r"\{\s*(\d+)", pattern)]
    if math.prod(counts) > MAX_REPEATS:
        raise refusal(setting, pattern, f"repeats more than {MAX_REPEATS:,} times")


def refusal(setting: str, pattern: str, problem: str) -> BadPattern:
    return BadPattern(
        f"the pattern {pattern[:80]!r} in {setting} {problem}. Write it more simply, or as a list "
        "of names."
    )
