"""What happened to the rows: each event, how often, and the first rows that it happened to."""

from collections import Counter, defaultdict

from minilora.data.conversation import Events
from minilora.data.examples import Examples, RowCounts
from minilora.errors import InputError
from minilora.system.messages import note

ROWS_SHOWN = 5
LINES_SHOWN = 30


class Tally:
    def __init__(self) -> None:
        self.rows = 0
        self.counts: Counter[str] = Counter()
        self.first_rows: dict[str, list[str]] = defaultdict(list)

    def add(self, events: Events, row: str) -> None:
        self.rows += 1
        for event in dict.fromkeys(events):
            self.counts[event] += 1
            if self.counts[event] <= ROWS_SHOWN:
                self.first_rows[event].append(row)

    def total(self, start: str) -> int:
        return sum(count for event, count in self.counts.items() if event.startswith(start))

    def lines(self) -> list[str]:
        lines = []
        # Unused fields come last, since only they can be too many to show.
        for event in sorted(self.counts, key=lambda event: event.endswith("not used")):
            count = self.counts[event]
            rows = ", ".join(self.first_rows[event]) + (", ..." if count > ROWS_SHOWN else "")
            lines.append(f"{count:,} {event} ({'rows' if count > 1 else 'row'} {rows})")
        if len(lines) > LINES_SHOWN:
            lines[LINES_SHOWN:] = [f"and {len(lines) - LINES_SHOWN:,} more that are not used"]
        return lines

    def report(self, file: str, examples: Examples) -> None:
        if not len(examples):
            raise InputError(
                f"{file}: no row is left to use: {'; '.join(self.lines())}. Mend the rows, or give "
                "flags that suit them, such as another --max-length."
            )
        examples.counts = RowCounts(
            self.rows, self.total("skipped"), self.total("cut"), self.total("skipped: longer")
        )
        duplicates = len(examples) - len(set(examples.digests))
        summary = (
            f"{self.rows:,} read: {len(examples):,} examples, {len(examples.ids):,} tokens, "
            f"{examples.trained.count(1):,} trained; {self.total('cut'):,} cut, "
            f"{self.total('skipped'):,} skipped, {duplicates:,} duplicates"
        )
        note(f"{'rows':<14}{summary}")
        for line in self.lines():
            note(f"{'':<14}{line}")
