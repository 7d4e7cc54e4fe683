"""Curves as an SVG picture: a panel for the loss, and below it one for each score."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from statistics import fmean

Curve = Sequence[tuple[int, float]]  # each step with its value
HEIGHT = 400  # of one panel, which is 720 wide
LEGEND_LINE = 18
# The edges of the frame inside a panel.
LEFT = 90
RIGHT = 700
TOP = 40
BOTTOM = 355

PICTURE = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" '
    'font-family="sans-serif" font-size="13">\n'
    '<rect width="720" height="{height}" fill="white"/>\n{elements}\n</svg>\n'
)
# A round marker on each point shows a curve of one point too.
POLYLINE = (
    '<marker id="dot{index}" overflow="visible"><circle r="1" fill="{colour}"/></marker>'
    '<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="1.5" '
    'style="marker: url(#dot{index})"/>'
)


def ticks(low: float, high: float, least_gap: float) -> list[float]:
    """A few multiples of a power of two, which span `low` to `high`."""
    gap = 2 ** math.ceil(math.log2(max((high - low) / 8, least_gap)))
    first = math.floor(low / gap)
    last = max(first + 1, math.ceil(high / gap))
    return [gap * number for number in range(first, last + 1)]


def label(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
    content = escape("".join(filter(str.isprintable, text)))  # XML has no control characters.
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{content}</text>'


def colour_of(index: int) -> str:
    """Steps of the golden angle keep any number of hues apart."""
    return f"hsl({205 + 137 * index}, 75%, 40%)"


def thinned(curve: Curve, most: int = 400) -> Curve:
    """A long curve as the means of neighbouring points."""
    size = len(curve) // most + 1
    stretches = [curve[start : start + size] for start in range(0, len(curve), size)]
    return [(some[-1][0], fmean(value for _, value in some)) for some in stretches]


def panel(title: str, curves: list[Curve]) -> str:
    points = [point for curve in curves for point in curve] or [(1, 1.0)]
    steps, values = zip(*points, strict=True)
    step_ticks = ticks(0, max(steps), least_gap=1)
    value_ticks = ticks(min(values), max(values), least_gap=max(*map(abs, values), 1) / 1000)
    low, *_, high = value_ticks

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / step_ticks[-1], 1)

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    svg = label(LEFT, 22, title, "start") + label(395, 392, "step")
    for step in step_ticks:
        svg += label(x_of(step), 373, f"{step:,.0f}")
    for value in value_ticks:
        svg += f'<path d="M{LEFT} {y_of(value)}H{RIGHT}" stroke="#ddd"/>'
        svg += label(82, y_of(value) + 4, f"{value:g}", "end")
    for index, curve in enumerate(curves):
        line = " ".join(f"{x_of(step)},{y_of(value)}" for step, value in curve)
        svg += POLYLINE.format(index=index, points=line, colour=colour_of(index))
    return svg


def curves_svg(panels: Mapping[str, Sequence[Curve]], legend: Sequence[str]) -> str:
    """Each panel has a curve for each name in the `legend`, which may be empty."""
    svg = ""
    height = 0
    for title, curves in panels.items():
        content = panel(title, list(map(thinned, curves)))
        svg += f'<g transform="translate(0 {height})">{content}</g>'
        height += HEIGHT
    for index, name in enumerate(legend):
        svg += label(LEFT, height + 12, name, "start", colour_of(index))
        height += LEGEND_LINE
    return PICTURE.format(height=height, elements=svg)
