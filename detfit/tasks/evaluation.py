"""What one evaluation found, in the forms that every task shares: metrics.json, the log, and comparisons."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.report.sections import Listing
from detfit.structures.rows import Row

Interval = tuple[float, float]
Values = Mapping[str, float | None]
"""By name. None where there is no truth to score against."""

_MANY_IMAGES = 500  # from here on the interval is narrow, and fewer resamples find it well enough


class Difference(NamedTuple):
    """A score less a baseline's, on the same images and classes."""

    baseline: float
    difference: float
    interval: Interval
    beyond_luck: bool


@dataclass(frozen=True)
class Evaluation(ABC):
    classes: Sequence[str]
    predictions: list[Row]
    images: list[int]  # those that were scored
    metrics: Values
    by_class: Mapping[str, Values]  # by metric
    by_source: Mapping[str, Values]  # empty unless the dataset is combined
    headlines: Mapping[str, str]  # the main scores, each with the metric in `by_class` whose mean it is
    own: Mapping[str, float] = field(default_factory=dict, kw_only=True)  # the values of val.metrics

    @abstractmethod
    def resampled(self, headline: str, classes: Collection[str], counts: np.ndarray) -> np.ndarray:
        """The score over these classes for each row of `counts`, which says how often each image is drawn, or NaN."""

    @abstractmethod
    def findings(self, dataset: Dataset, split: str) -> dict[str, Any]:
        """Plain values for `Task.sections`. A run keeps them in a file, so that its report stays whole."""

    @abstractmethod
    def table_rows(self) -> list[Sequence[str]]:
        """What `eval` prints, the header first."""

    def write_files(self, folder: Path, dataset: Dataset, split: str) -> list[Listing]:
        """Whatever else `eval` writes for this task. Returns what the report lists of it."""
        return []

    @cached_property
    def intervals(self) -> dict[str, Interval | None]:
        """For each headline, where 95% of the images' resamples lie. One image's resamples are all alike."""
        if len(self.images) < 2:
            return dict.fromkeys(self.headlines)
        counts = draw_counts(len(self.images))
        return {name: interval(self.resampled(name, self.classes, counts)) for name in self.headlines}

    def score(self, headline: str, classes: Collection[str]) -> float | None:
        if set(classes) == set(self.classes):
            return self.metrics[headline]
        values = [value for name in classes if (value := self.by_class[self.headlines[headline]][name]) is not None]
        return fmean(values) if values else None

    def against(self, baseline: "Evaluation", classes: Collection[str]) -> dict[str, Difference]:
        """For each headline that both have. They meet the same resamples, so shared luck cancels out."""
        if len(self.images) < 2:
            return {}
        found, counts = {}, draw_counts(len(self.images))
        for name in (name for name in self.headlines if name in baseline.headlines):
            own, other = self.score(name, classes), baseline.score(name, classes)
            bounds = interval(self.resampled(name, classes, counts) - baseline.resampled(name, classes, counts))
            if own is not None and other is not None and bounds is not None:
                found[name] = Difference(other, own - other, bounds, not bounds[0] <= 0 <= bounds[1])
        return found

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json."""
        content: dict[str, Any] = {name: value if math.isfinite(value) else None for name, value in self.own.items()}
        content |= self.metrics
        content |= {f"{name}_by_class": values for name, values in self.by_class.items()}
        content |= {f"{name}_interval": bounds and list(bounds) for name, bounds in self.intervals.items()}
        return content | {"images": len(self.images)} | ({"sources": self.by_source} if self.by_source else {})

    def as_metrics(self) -> dict[str, float]:
        """The keys of a validation's row in metrics.jsonl. A metric without any truth is left out."""
        flat = {**self.own, **self.metrics}
        for scope, values in (*self.by_class.items(), *self.by_source.items()):
            flat |= {f"{scope}/{name}": value for name, value in values.items()}
        return {f"val/{key}": value for key, value in flat.items() if value is not None}


def images_by_source(split: Split, images: Sequence[int]) -> dict[str, list[int]]:
    """Empty unless the dataset is combined."""
    sources = split.sources if len(split.sources) > 1 else ()
    return {source.name: [position for position in images if split.source(position) is source] for source in sources}


def draw_counts(images: int) -> np.ndarray:
    """(resamples, images): how often each is drawn. Always the same, so that two models meet the same resamples."""
    resamples = 1000 if images < _MANY_IMAGES else 200
    return np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), resamples).astype(np.float32)


def interval(resampled: np.ndarray) -> Interval | None:
    """The middle 95%. None if there is no truth."""
    values = resampled[~np.isnan(resampled)]
    return tuple(np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else None
