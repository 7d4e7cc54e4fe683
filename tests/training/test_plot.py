import random
from xml.etree import ElementTree

import pytest

from minilora.training import plot


@pytest.mark.parametrize("seed", range(30))
def test_the_curve_fills_the_frame_and_can_be_read_off_the_axis(seed):
    rng = random.Random(seed)
    base, span = rng.choice([0, 0.1, 2, 1e6]), rng.choice([0, 0.1, 5])
    curve = [(step, base + span * rng.random()) for step in range(1, rng.choice([2, 9, 300]))]
    svg = ElementTree.fromstring(plot.curves_svg({"loss": [curve, []]}, ["a < b\x00", "empty"]))
    line, _ = svg.findall(".//{*}polyline")
    points = [tuple(map(float, point.split(","))) for point in line.get("points").split()]
    labels = [text.text for text in svg.findall(".//{*}text[@text-anchor='end']")]
    low, high = float(labels[0]), float(labels[-1])
    assert 2 <= len(labels) <= 10 and high - low <= 2 * span + (base + 1) / 100
    for (x, y), (_, loss) in zip(points, curve, strict=True):
        assert plot.LEFT <= x <= plot.RIGHT and plot.TOP <= y <= plot.BOTTOM
        up = (plot.BOTTOM - y) / (plot.BOTTOM - plot.TOP)
        assert low + up * (high - low) == pytest.approx(loss, abs=(high - low) / 200)
