"""What a task gives the page to show. Every string in it is text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from detfit.report.charts import Chart


class WorstImage(NamedTuple):
    name: str
    mistakes: str
    pictures: Sequence[str]  # the truth and the prediction, as JPEG in base64; none if the image cannot be read


class Confusion(NamedTuple):
    note: str
    names: Sequence[str]
    rows: Sequence[Sequence[float]]  # the truth down, and the prediction across


class Listing(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str
    link: str | None = None  # a page that has more, relative to the report


class Sections(NamedTuple):
    tiles: Mapping[str, float | None]
    notes: Sequence[str]
    score: str  # what the headings call it
    logged: Sequence[str]  # the keys in metrics.jsonl that chart it
    by_class: Mapping[str, Mapping[str, float | None]]  # by column; the first orders the classes
    charts: Mapping[str, Sequence[Chart]]  # by heading
    confusion: Confusion
    worst: Sequence[WorstImage]


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
