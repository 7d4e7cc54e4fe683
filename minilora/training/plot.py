"""Loss curves as an SVG picture."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

Curve = Sequence[tuple[int, float]]  # each step with its loss
COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#666666")
WIDTH = 720
HEIGHT = 400
# The edges of the frame inside the picture.
LEFT = 60
RIGHT = 700
TOP = 40
BOTTOM = 355


def thinned(curve: Curve, most: int = 400) -> Curve:
    """A long curve as the means of neighbouring points."""
    size = math.ceil(len(curve) / most)
    points = []
    for start in range(0, len(curve), size):
        steps, losses = zip(*curve[start : start + size], strict=True)
        points.append((steps[-1], fmean(losses)))
    return points


def ticks(low: float, high: float, least_gap: float) -> list[float]:
    """A few round values that span `low` to `high`."""
    wanted = max((high - low) / 6, least_gap)
    unit = 10 ** math.floor(math.log10(wanted))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if wanted <= 1.001 * unit * factor)
    first = math.floor(low / gap)
    last = max(first + 1, math.ceil(high / gap))
    return [gap * number for number in range(first, last + 1)]


def label(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'


def loss_svg(curves: Mapping[str, Curve]) -> str:
    curves = {name: thinned(curve) for name, curve in curves.items() if curve}
    points = [point for curve in curves.values() for point in curve] or [(1, 1.0)]
    steps, losses = zip(*points, strict=True)
    step_ticks = ticks(0, max(steps), least_gap=1)
    loss_ticks = ticks(min(losses), max(losses), least_gap=max(*losses, 1) / 1000)

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / step_ticks[-1], 1)

    def y_of(loss: float) -> float:
        share = (loss - loss_ticks[0]) / (loss_ticks[-1] - loss_ticks[0])
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)

    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        label((LEFT + RIGHT) / 2, HEIGHT - 8, "step"),
        label(LEFT - 8, TOP - 18, "loss", "end"),
    ]
    for step in step_ticks:
        elements.append(label(x_of(step), BOTTOM + 18, f"{step:,.0f}"))
    for loss in loss_ticks:
        elements.append(f'<path d="M{LEFT} {y_of(loss)}H{RIGHT}" stroke="#ddd"/>')
        elements.append(label(LEFT - 8, y_of(loss) + 4, f"{loss:g}", "end"))
    for index, (name, curve) in enumerate(curves.items()):
        colour = COLOURS[index % len(COLOURS)]
        line = [(x_of(step), y_of(loss)) for step, loss in curve]
        path = " ".join(f"{x},{y}" for x, y in line)
        elements.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        if len(line) <= 30:
            elements += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in line]
        elements.append(label(LEFT + 40 + 150 * index, TOP - 18, f"— {name}", "start", colour))
    return "\n".join([*elements, "</svg>"]) + "\n"
