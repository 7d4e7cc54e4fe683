"""Loss curves as an SVG picture."""

import math
from html import escape

Curve = list[tuple[int, float]]
COLOURS = ("#1f77b4", "#d95f02", "#1b9e77", "#7570b3", "#e7298a", "#666666")
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 400, 60, 700, 40, 355


def thinned(curve: Curve, most: int = 400) -> Curve:
    """A long curve as the means of runs of neighbouring points."""
    size = math.ceil(len(curve) / most)
    runs = [curve[start : start + size] for start in range(0, len(curve), size)]
    return [(run[-1][0], sum(loss for _, loss in run) / len(run)) for run in runs]


def ticks(low: float, high: float, least: float) -> list[float]:
    """A few round values that span `low` to `high`, at least `least` apart."""
    wanted = max((high - low) / 6, least)
    unit = 10 ** math.floor(math.log10(wanted))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if wanted <= 1.001 * unit * factor)
    first = math.floor(low / gap)
    return [gap * n for n in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def loss_svg(curves: dict[str, Curve]) -> str:
    curves = {name: thinned(curve) for name, curve in curves.items() if curve}
    points = [point for curve in curves.values() for point in curve] or [(1, 1.0)]
    steps, losses = zip(*points, strict=True)
    xs, ys = ticks(0, max(steps), 1), ticks(min(losses), max(losses), max(*losses, 1) / 1000)

    def place(step: float, loss: float) -> tuple[float, float]:
        across, up = step / xs[-1], (loss - ys[0]) / (ys[-1] - ys[0])
        return round(LEFT + (RIGHT - LEFT) * across, 1), round(BOTTOM - (BOTTOM - TOP) * up, 1)

    def label(x: float, y: float, text: str, anchor: str = "middle", colour: str = "#333") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{escape(text)}</text>'

    parts = [
        label((LEFT + RIGHT) / 2, HEIGHT - 8, "step"),
        label(LEFT - 8, TOP - 18, "loss", "end"),
    ]
    parts += [label(place(step, 0)[0], BOTTOM + 18, f"{step:,.0f}") for step in xs]
    for loss in ys:
        y = place(0, loss)[1]
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#ddd"/>')
        parts.append(label(LEFT - 8, y + 4, f"{loss:g}", "end"))
    for index, (name, curve) in enumerate(curves.items()):
        colour, line = COLOURS[index % len(COLOURS)], [place(*point) for point in curve]
        path = " ".join(f"{x},{y}" for x, y in line)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        if len(line) <= 30:
            parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in line]
        parts.append(label(LEFT + 40 + 150 * index, TOP - 18, f"— {name}", "start", colour))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="sans-serif" font-size="13">\n'
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
