"""One row of a file, and what every reader needs to know of the rows that are wanted."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from minilora.errors import InputError
from minilora.system.disk import Json

MAX_ROW = 2**24  # characters; a plain text file may be longer
TOO_LONG = f"longer than {MAX_ROW:,} characters. Split it."

# How many of these columns would a row be read from? It is 0 if they are no known shape.
Fits = Callable[[Iterable[str]], int]
Found = Iterator[tuple[int | None, Any]]  # each value, after the line that it starts on


class Row(NamedTuple):
    file: str
    number: int  # from 1
    line: int | None
    columns: Json

    @property
    def place(self) -> str:
        line = f" (line {self.line})" if self.line not in (None, self.number) else ""
        return f"{self.file}, row {self.number}{line}"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.place}: {problem}")


def column(name: object) -> str:
    return str(name).strip().lower()


def listed(names: Iterable[Any], most: int = 20) -> str:
    """Names for a message. A file with no header can have very many, and very long ones."""
    shown = [repr(str(name)[:80]) for name in names]
    if len(shown) > most:
        shown[most:] = [f"and {len(shown) - most:,} more"]
    return f"[{', '.join(shown)}]"
