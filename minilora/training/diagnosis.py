"""What the curves of a finished run say: it diverged, it overfitted, or it stopped too soon."""

import math
from itertools import pairwise
from statistics import fmean, median

from minilora.system.disk import Json
from minilora.training.history import Evaluation, best_evaluation, curve, evaluations

# A change in a loss counts if it is above both of these.
CLEAR_SHARE = 0.05
CLEAR_AMOUNT = 0.01
BLOW_UP = 0.5  # Small losses are erratic, so a smaller rise in training is no sign of divergence.
LOWER_RATE = "Try --lr auto, or a fifth of the rate that this run had."


def diagnose(history: list[Json], metric: str | None, stopped_early: bool = False) -> str | None:
    """One line with what to try, or None if the curves look sound."""
    losses = [point.value for point in curve(history, "loss")]
    if not losses:
        return None
    # One step's loss depends on its rows. The jumps between neighbours show by how much.
    noise = median([abs(a - b) for a, b in pairwise(losses)] or [0])
    held_out = evaluations(history, metric)

    rise = training_rise(losses, noise)
    if rise:
        return f"The run diverged: {rise}. {LOWER_RATE}"
    if held_out:
        best = best_evaluation(history, metric)
        last = held_out[-1]
        if is_below([best.loss], [last.loss]):
            rise = f"rose from {best.loss:.4f} at step {best.step:,} to {last.loss:.4f}"
            third = max(1, len(losses) // 3)
            up_to_best = losses[: best.step][-third:] or losses[:1]
            if is_below(up_to_best, losses[-third:], noise):
                return f"The run diverged: the held-out loss {rise}. {LOWER_RATE}"
            return (
                f"The run overfitted: the held-out loss {rise}, while the training loss did not. "
                "Use best/, or try fewer --epochs, a lower --lr or more rows."
            )
    fall = late_fall(held_out, losses, noise)
    if not fall or stopped_early:  # More steps would not help a run that ran out of patience.
        return None
    return (
        f"The run was still improving quickly when it ended: {fall}. Try more --epochs or --steps, "
        "or a higher --lr."
    )


def training_rise(losses: list[float], noise: float) -> str | None:
    """Did the training loss end well above where it had been, or shoot up on the way?"""
    third = max(1, len(losses) // 3)
    end = losses[-third:]
    for earlier in (losses[:1], losses[:third], losses[-2 * third : -third]):
        if earlier and is_below(earlier, end, noise, share=0.3, amount=BLOW_UP):
            return f"the training loss rose from {fmean(earlier):.4f} to {fmean(end):.4f}"
    # One high loss may be an odd batch, so we look for two in a row.
    peak = max(map(min, pairwise(losses)), default=losses[0])
    if is_below(losses[:1], [peak], 2 * noise, share=0.5, amount=BLOW_UP):
        return f"the training loss began at {losses[0]:.4f}, and for a time was above {peak:.4f}"
    return None


def late_fall(held_out: list[Evaluation], losses: list[float], noise: float) -> str | None:
    """A decaying rate flattens the very end of any curve, so we look further back than that."""
    if held_out:
        last = held_out[-1]
        late = [point for point in held_out if 0.4 * last.step <= point.step <= 0.8 * last.step]
        earlier = late[-1] if late else held_out[0]
        if not is_below([last.loss], [earlier.loss]):
            return None
        if late:
            fall = f"from {earlier.loss:.4f} at step {earlier.step:,} to {last.loss:.4f}"
            return f"the held-out loss fell {fall}"
    third = len(losses) // 3
    middle = losses[-2 * third : -third]
    if not middle or not is_below(losses[-third:], middle, noise):
        return None
    if fmean(middle) > fmean(losses[:third]):  # Then the end is only a recovery.
        return None
    return (
        f"in its last third, the loss fell from {fmean(middle):.4f} to {fmean(losses[-third:]):.4f}"
    )


def is_below(
    low: list[float],
    high: list[float],
    noise: float = 0,
    share: float = CLEAR_SHARE,
    amount: float = CLEAR_AMOUNT,
) -> bool:
    """Is one mean clearly below the other? `noise` is the standard deviation of each value."""
    standard_error = noise * math.sqrt(1 / len(low) + 1 / len(high))
    least = max(share * abs(fmean(high)), amount, 2 * standard_error)
    return fmean(high) - fmean(low) > least
