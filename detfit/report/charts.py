"""Line charts as SVG. Titles and names stay out of it: the template writes them, as text that wraps."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple
from xml.etree import ElementTree

import leather
import numpy as np

_WIDTH, _HEIGHT = 480, 270
_MOST_POINTS, _MOST_DOTS = 300, 30
_COLOURS = ("#1f6fb2", "#d9531e", "#2e8b57", "#8e5bb5", "#b8860b", "#c2407e", "#11929b", "#6b6b6b")

Points = Sequence[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    svg: str
    colours: dict[str, str]  # by entry of the legend


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    marks: Collection[float] = (),
    x_max: float = 0,
    y_max: float = 0,
    groups: Mapping[str, str] | None = None,
) -> Chart | None:
    """None without points. The axes reach from zero to at least `x_max` and `y_max`, and `marks` are dashed verticals.

    `groups` has an entry of the legend for each line. Lines with the same entry share a colour.
    """
    lines = {name: _thin(points) for name, points in series.items() if points}
    if not lines:
        return None
    extent = np.vstack([*lines.values(), (0, 0), (max([x_max, *marks]), y_max)])
    (left, bottom), (right, top) = extent.min(axis=0).tolist(), extent.max(axis=0).tolist()
    chart, groups = leather.Chart(), groups or {name: name for name in lines}
    colours = colours_of(groups.values())
    chart.add_x_scale(left, right)
    chart.add_y_scale(bottom, top)
    chart.add_x_axis(name=x_label, tick_formatter=_tick)
    chart.add_y_axis(tick_formatter=_tick)
    for x in marks:
        chart.add_series(leather.Series([(x, bottom), (x, top)]), _Line("#999", 1, "3 3"))
    for name, points in lines.items():
        chart.add_series(leather.Series(points.tolist()), _Line(colours[groups[name]], 1.5))
        if len(points) < _MOST_DOTS:
            chart.add_series(leather.Series(points.tolist()), _Dots(colours[groups[name]], 2.5))
    svg = ElementTree.Element("svg", viewBox=f"0 {_HEIGHT // 20} {_WIDTH} {_HEIGHT * 0.9:g}")  # less its margins
    svg.append(chart.to_svg_group(_WIDTH, _HEIGHT))
    return Chart(title, ElementTree.tostring(svg, "unicode"), colours)


def colours_of(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(_COLOURS)))


class _WithoutLegend:
    def legend_to_svg(self, *_: object) -> list[object]:
        return []


class _Line(_WithoutLegend, leather.Line):
    pass


class _Dots(_WithoutLegend, leather.Dots):
    pass


def _tick(value: float, *_: int) -> str:
    return f"{float(value):g}"


def _thin(points: Points) -> np.ndarray:
    """Means of neighbours, which keeps a long run's page small and its loss readable."""
    edges = np.linspace(0, len(points), min(len(points), _MOST_POINTS) + 1).round().astype(int)
    return np.add.reduceat(np.array(points, float), edges[:-1]) / np.diff(edges)[:, None]
