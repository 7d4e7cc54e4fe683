"""The lessons' pictures, written as SVG. There is nothing about LoRA to learn in this file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from minilora.training.plot import colour_of, label, ticks

FOLDER = Path("runs/lessons")
WIDTH = 720
HEIGHT = 370  # of one panel
LETTER_WIDTH = 7.2
# The edges of the frame inside a panel.
LEFT = 75
RIGHT = 690
TOP = 65
BOTTOM = 315

Points = Sequence[tuple[float, float]]
Panel = list[str]  # SVG elements


@dataclass
class Axis:
    """It runs from its first tick to its last."""

    name: str
    ticks: Sequence[float]
    log: bool = False

    def place(self, value: float, start: float, end: float) -> float:
        low = self.ticks[0]
        high = self.ticks[-1]
        value = min(max(value, low), high)
        if self.log:
            share = math.log(value / low) / math.log(high / low)
        else:
            share = (value - low) / (high - low)
        return round(start + share * (end - start), 1)


def from_zero(name: str, most: float) -> Axis:
    return Axis(name, ticks(0, most, least_gap=0))


def doubling(name: str, most: float) -> Axis:
    """An axis of 1, 2, 4 and so on, which ends at `most`."""
    powers = [2**n for n in range(max(1, round(math.log2(most))))]
    return Axis(name, [*powers, most], log=True)


def box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"/>'


def heading(title: str, names: Sequence[str]) -> Panel:
    """The title, and below it a legend that gives each name the next colour."""
    elements = [f'<g font-weight="bold">{label(LEFT, 22, title, "start")}</g>']
    x = LEFT
    for index, name in enumerate(names):
        elements.append(box(x, 36, 11, 11, colour_of(index)))
        elements.append(label(x + 16, 46, name, "start"))
        x += round(34 + LETTER_WIDTH * len(name))
    return elements


def x_axis(axis: Axis, left: int = LEFT) -> Panel:
    elements = [label((left + RIGHT) / 2, BOTTOM + 40, axis.name)]
    for tick in axis.ticks:
        x = axis.place(tick, left, RIGHT)
        elements.append(f'<path d="M{x} {TOP}V{BOTTOM}" stroke="#eee"/>')
        is_wide = axis.log and axis.ticks[-1] > 1e6 * axis.ticks[0]
        text = f"1e{math.log10(tick):.0f}" if is_wide else f"{tick:,g}"
        elements.append(label(x, BOTTOM + 18, text))
    return elements


def y_axis(axis: Axis) -> Panel:
    name = label(-(TOP + BOTTOM) / 2, 22, axis.name)
    elements = [f'<g transform="rotate(-90)">{name}</g>']
    for tick in axis.ticks:
        y = axis.place(tick, BOTTOM, TOP)
        elements.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#eee"/>')
        elements.append(label(LEFT - 8, y + 4, f"{tick:g}", "end"))
    return elements


def chart(
    title: str,
    x: Axis,
    y: Axis,
    curves: Mapping[str, Points],
    marks: Mapping[str, Sequence[float]] | None = None,
    filled: bool = False,
) -> Panel:
    """Curves, which are `filled` for a histogram, and upright lines at the x of each mark."""
    marks = marks or {}
    elements = heading(title, [*curves, *marks]) + x_axis(x) + y_axis(y)
    for index, curve in enumerate(curves.values()):
        colour = colour_of(index)
        line = [(x.place(a, LEFT, RIGHT), y.place(b, BOTTOM, TOP)) for a, b in curve]
        if filled:
            line = [(line[0][0], BOTTOM), *line, (line[-1][0], BOTTOM)]
        points = " ".join(f"{a},{b}" for a, b in line)
        style = f'fill="{colour}" fill-opacity="{0.25 * filled}" stroke="{colour}" stroke-width="2"'
        elements.append(f'<polyline points="{points}" {style}/>')
        if 2 < len(line) < 12:
            elements += [f'<circle cx="{a}" cy="{b}" r="4" fill="{colour}"/>' for a, b in line]
    for index, values in enumerate(marks.values(), start=len(curves)):
        for value in values:
            path = f"M{x.place(value, LEFT, RIGHT)} {TOP}V{BOTTOM}"
            elements.append(f'<path d="{path}" stroke="{colour_of(index)}" stroke-width="1.5"/>')
    return elements


def stacked_bars(title: str, unit: str, bars: Mapping[str, Mapping[str, float]]) -> Panel:
    """One bar for each name. All bars have the same parts, in the same order."""
    left = 180  # The names stand before the bars.
    axis = from_zero(unit, 1.1 * max(sum(parts.values()) for parts in bars.values()))
    elements = heading(title, list(next(iter(bars.values())))) + x_axis(axis, left)
    for number, (name, parts) in enumerate(bars.items()):
        y = TOP + (BOTTOM - TOP) * (number + 0.5) / len(bars)
        elements.append(label(left - 8, y + 4, name, "end"))
        total = 0.0
        for index, value in enumerate(parts.values()):
            start = axis.place(total, left, RIGHT)
            total += value
            end = axis.place(total, left, RIGHT)
            elements.append(box(start, y - 15, end - start, 30, colour_of(index)))
        elements.append(label(end + 6, y + 4, f"{total:,.0f}", "start"))
    return elements


def save(name: str, *panels: Panel) -> None:
    """Write the panels, one below the other, and say where."""
    height = HEIGHT * len(panels)
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">']
    lines.append(box(0, 0, WIDTH, height, "white"))
    for number, panel in enumerate(panels):
        lines += [f'<g font-size="13" transform="translate(0 {number * HEIGHT})">', *panel, "</g>"]
    FOLDER.mkdir(parents=True, exist_ok=True)
    path = FOLDER / f"{name}.svg"
    path.write_text("\n".join([*lines, "</svg>\n"]), encoding="utf-8")
    print(f"\nPicture: {path}")
