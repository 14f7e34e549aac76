"""The geometry of a line chart. The template turns it into SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 480, 240, 52, 466, 16, 204
_MOST_POINTS = 300
_COLOURS = ("#1f6fb2", "#d9531e", "#2e8b57", "#8e5bb5", "#b8860b", "#c2407e", "#11929b", "#6b6b6b")

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    name: str
    colour: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """Positions are in SVG units."""

    title: str
    x_label: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    marks: Sequence[tuple[float, str]] = (),
    x_max: float = 0,
    y_max: float = 0,
) -> Chart | None:
    """Both axes start at zero. None if there is nothing to draw."""
    thinned = {name: _thin(points) for name, points in series.items() if points}
    if not thinned:
        return None
    x_max = max(x_max, *(float(points[:, 0].max()) for points in thinned.values())) or 1
    y_max = y_max or 1.05 * max(float(points[:, 1].max()) for points in thinned.values()) or 1

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * value / x_max, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * max(0, value) / abs(y_max), 1)

    lines = [
        Line(name, _COLOURS[number % len(_COLOURS)], [(x(a), y(b)) for a, b in points.tolist()])
        for number, (name, points) in enumerate(thinned.items())
    ]
    x_ticks, y_ticks = ([(at(v), f"{v:g}") for v in _ticks(abs(top))] for at, top in ((x, x_max), (y, y_max)))
    placed = [(x(value), label) for value, label in marks if value <= x_max]
    return Chart(title, x_label, lines, x_ticks, y_ticks, placed)


def _thin(points: Points) -> np.ndarray:
    """Means of neighbours, which keeps a long run's page small and its loss readable."""
    edges = np.linspace(0, len(points), min(len(points), _MOST_POINTS) + 1).round().astype(int)
    return np.add.reduceat(np.array(points, float), edges[:-1]) / np.diff(edges)[:, None]


def _ticks(top: float) -> list[float]:
    magnitude = 10 ** math.floor(math.log10(top / 5))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if top / (factor * magnitude) <= 6)
    return [number * step for number in range(math.floor(top / step + 1e-9) + 1)]
