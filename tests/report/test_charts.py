import re
from xml.etree import ElementTree

import pytest

from detfit.report.charts import line_chart


@pytest.mark.parametrize("lines", [1, 2])
def test_the_top_tick_and_its_label_are_in_view(lines):
    """leather starts the plot higher up where it has no legend to make room for."""
    points = [(step, 0.000099 * step) for step in range(41)]
    svg = ElementTree.fromstring(line_chart("Rate", "step", dict.fromkeys("ab"[:lines], points)).svg)

    def heights(element, above):
        moved = re.match(r"translate\([\d.]+ ([\d.]+)\)", element.get("transform", ""))
        above += float(moved[1]) if moved else 0
        own = [above + float(element.get("y"))] if element.text == "0.004" else []
        return own + [height for child in element for height in heights(child, above)]

    (label,) = heights(svg, 0)
    assert label - 8 >= float(svg.get("viewBox").split()[1])
