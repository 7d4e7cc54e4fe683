"""Which of several runs is best, and whether that can be said at all."""

import math
from dataclasses import dataclass

from minilora.system.disk import Json
from minilora.system.messages import note
from minilora.training.checkpoint import Origin
from minilora.training.history import SHARES, curve, shown
from minilora.training.past_run import PastRun


@dataclass(frozen=True)
class Entry:
    name: str
    run: PastRun
    settings: Json
    origin: Origin
    best_step: int | None  # None if nothing was held out
    scores: dict[str, float | None]  # those of best/, with the loss first
    peak_memory: int

    @property
    def metrics(self) -> list[str]:
        """An objective's own figures are not among them, since lower may be better for those."""
        functions = self.settings.get("metric plug-in")
        return [*(functions.split(", ") if functions else ()), *(self.settings["metric"] or ())]

    @property
    def seconds(self) -> float:
        return sum(point.value for point in curve(self.run.history, "seconds"))


def is_same_test(entries: list[Entry]) -> bool:
    """Whether the runs held out the same rows, and so can be ranked. It warns where they differ."""
    first, *others = entries
    for entry in others:
        pair = f"{first.name} and {entry.name}"
        tokens = [one.origin.data.get("held-out") for one in (first, entry)]
        rows = [one.origin.held_out.get("fingerprint") for one in (first, entry)]
        if not all(tokens):
            note(f"Warning: nothing shows whether {pair} held out the same rows.")
        elif tokens[0] != tokens[1] and not (all(rows) and rows[0] == rows[1]):
            note(
                f"Warning: {pair} held out different rows, so their scores cannot be compared. "
                "Give all runs the same --data and --split-seed, or the same --eval-data."
            )
            return False
    return True


def verdict(entries: list[Entry]) -> str:
    """By the first metric that all runs have, and then by the loss."""
    shared = [name for name in entries[0].scores if all(has(entry, name) for entry in entries)]
    by = next((name for name in entries[0].metrics if name in shared), "loss")
    has_one_loss = have_one_loss(entries)
    if by == "loss" and not has_one_loss:
        by = "reward_accuracy"  # Unlike DPO's loss, this means the same for any beta.
    if by != "loss" and by not in shared:
        return (
            "These runs held out the same rows, but their tokens or objectives differ, so their "
            "losses cannot be compared. Rank them by a --metric."
        )

    def merit(entry: Entry) -> tuple[float, float]:
        score = None if by == "loss" else entry.scores[by]
        loss = entry.scores["loss"] if has_one_loss else None
        return score or 0, -(loss or 0)

    best, second, *_ = sorted(entries, key=merit, reverse=True)
    ours = best.scores[by] or 0
    theirs = second.scores[by] or 0
    if merit(best) == merit(second):
        return f"{best.name} and {second.name} are level, with held-out {by} {shown(by, ours)}."
    text = (
        f"{best.name} is {'better' if len(entries) == 2 else 'best'}: held-out {by} "
        f"{shown(by, ours)}, against {shown(by, theirs)} for {second.name}"
    )
    if ours == theirs:
        return f"{text}, and a lower loss."
    count = best.origin.held_out.get("count")
    if by in SHARES and count:
        standard_error = math.sqrt(max(0, ours * (1 - ours) + theirs * (1 - theirs)) / count)
        if ours - theirs < 2 * standard_error:
            return f"{text}. On {count:,} rows, a gap that small can be chance."
    return f"{text}."


def has(entry: Entry, name: str) -> bool:
    return entry.scores.get(name) is not None


def have_one_loss(entries: list[Entry]) -> bool:
    settings = ("objective", "objective plug-in", "beta")
    kinds = set()
    for entry in entries:
        kinds.add((entry.origin.data.get("held-out"), *map(entry.settings.get, settings)))
    return len(kinds) == 1
