"""Curves as an SVG picture: a panel for the loss, and below it one for each score."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

from minilora.system.messages import printable

Curve = Sequence[tuple[int, float]]  # each step with its value
COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#666666")
DASHES = ("none", "6 3", "2 2")  # These tell curves apart once the colours are used up.
WIDTH = 720
HEIGHT = 400  # of one panel
LEGEND_LINE = 18
LETTER_WIDTH = 7.5
# The edges of the frame inside the first panel.
LEFT = 60
RIGHT = 700
TOP = 40
BOTTOM = 355


def thinned(curve: Curve, most: int = 400) -> Curve:
    """A long curve as the means of neighbouring points."""
    size = math.ceil(len(curve) / most)
    points = []
    for start in range(0, len(curve), size):
        steps, values = zip(*curve[start : start + size], strict=True)
        points.append((steps[-1], fmean(values)))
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
    content = escape(printable(text))
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{content}</text>'


def colour_of(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def stroke(index: int) -> str:
    dashes = DASHES[index // len(COLOURS) % len(DASHES)]
    return f'fill="none" stroke="{colour_of(index)}" stroke-width="1.5" stroke-dasharray="{dashes}"'


def panel(title: str, curves: list[Curve], offset: int) -> list[str]:
    """It lies `offset` below the first panel."""
    top = TOP + offset
    bottom = BOTTOM + offset
    curves = [thinned(curve) if curve else [] for curve in curves]
    points = [point for curve in curves for point in curve] or [(1, 1.0)]
    steps, values = zip(*points, strict=True)
    step_ticks = ticks(0, max(steps), least_gap=1)
    value_ticks = ticks(min(values), max(values), least_gap=max(*map(abs, values), 1) / 1000)

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / step_ticks[-1], 1)

    def y_of(value: float) -> float:
        share = (value - value_ticks[0]) / (value_ticks[-1] - value_ticks[0])
        return round(bottom - (bottom - top) * share, 1)

    elements = [
        label(LEFT, top - 18, title, "start"),
        label((LEFT + RIGHT) / 2, bottom + 37, "step"),
    ]
    for step in step_ticks:
        elements.append(label(x_of(step), bottom + 18, f"{step:,.0f}"))
    for value in value_ticks:
        elements.append(f'<path d="M{LEFT} {y_of(value)}H{RIGHT}" stroke="#ddd"/>')
        elements.append(label(LEFT - 8, y_of(value) + 4, f"{value:g}", "end"))
    for index, curve in enumerate(curves):
        line = [(x_of(step), y_of(value)) for step, value in curve]
        path = " ".join(f"{x},{y}" for x, y in line)
        if line:
            elements.append(f'<polyline points="{path}" {stroke(index)}/>')
        if len(line) <= 30:
            colour = colour_of(index)
            elements += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in line]
    return elements


def curves_svg(panels: Mapping[str, Mapping[str, Curve]]) -> str:
    """Every panel names the same curves, in the same order. One that is empty is left out."""
    elements = []
    for number, (title, curves) in enumerate(panels.items()):
        elements += panel(title, list(curves.values()), offset=number * HEIGHT)

    # The legend runs along the foot of the picture.
    x: float = LEFT
    y = len(panels) * HEIGHT + LEGEND_LINE
    for index, name in enumerate(next(iter(panels.values()))):
        if not any(curves[name] for curves in panels.values()):
            continue
        width = 50 + LETTER_WIDTH * len(name)
        if x > LEFT and x + width > WIDTH:
            x = LEFT
            y += LEGEND_LINE
        elements.append(f'<path d="M{x} {y - 4}h24" {stroke(index)}/>')
        elements.append(label(x + 30, y, name, "start", colour_of(index)))
        x += width
    height = y + LEGEND_LINE
    opening = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
    ]
    return "\n".join([*opening, *elements, "</svg>"]) + "\n"
