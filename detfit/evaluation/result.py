"""Everything that one evaluation found, and its forms in metrics.json and metrics.jsonl."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from detfit.evaluation.errors import Errors
from detfit.evaluation.resampling import Interval, draw_counts, interval, resampled_ap
from detfit.evaluation.scoring import Scores, Truth
from detfit.structures.rows import Row


class Difference(NamedTuple):
    """An AP less a baseline's, on the same images and classes."""

    baseline: float
    difference: float
    interval: Interval
    beyond_luck: bool


@dataclass(frozen=True)
class Evaluation:
    truth: Truth
    predictions: list[Row]
    images: list[int]  # those that were scored
    scores: dict[str, Scores]  # by kind: bbox, segm
    by_source: dict[str, dict[str, Scores]]  # empty unless the dataset is combined
    errors: Errors
    own: dict[str, float] = field(default_factory=dict)  # the values of val.metrics

    @cached_property
    def _resampled(self) -> dict[str, np.ndarray]:
        """Empty for one image, whose resamples are all alike."""
        kinds = self.scores if len(self.images) > 1 else ()
        return {
            k: resampled_ap(self.truth, self.predictions, k, self.images, draw_counts(len(self.images))) for k in kinds
        }

    def intervals(self) -> dict[str, Interval | None]:
        """By kind, where the AP of 95% of the images' resamples lies."""
        return dict.fromkeys(self.scores) | {kind: interval(values) for kind, values in self._resampled.items()}

    def against(self, baseline: "Evaluation", classes: Collection[str]) -> dict[str, Difference]:
        """For each kind that both have, on these classes. They meet the same resamples, so shared luck cancels out."""
        found = {}
        for kind in (kind for kind in self._resampled if kind in baseline.scores):
            (own, own_resampled), (other, other_resampled) = (side._ap(kind, classes) for side in (self, baseline))
            bounds = interval(own_resampled - other_resampled)
            if own is not None and other is not None and bounds is not None:
                found[kind] = Difference(other, own - other, bounds, not bounds[0] <= 0 <= bounds[1])
        return found

    def _ap(self, kind: str, classes: Collection[str]) -> tuple[float | None, np.ndarray]:
        """The AP over some classes, and its resamples."""
        if set(classes) == set(self.truth.classes):
            return self.scores[kind].metrics["ap"], self._resampled[kind]
        labels = {label for label, name in enumerate(self.truth.classes) if name in classes}
        truth = replace(self.truth, rows=[row for row in self.truth.rows if row["category_id"] in labels])
        values = [ap for name in classes if (ap := self.scores[kind].ap_by_class[name]) is not None]
        resampled = resampled_ap(truth, self.predictions, kind, self.images, draw_counts(len(self.images)))
        return fmean(values) if values else None, resampled

    def _headline(self) -> dict[str, Any]:
        best_f1 = {"best_f1": self.errors.f1, "best_f1_threshold": self.errors.threshold}
        own = {name: value if math.isfinite(value) else None for name, value in self.own.items()}
        return own | _metrics(self.scores) | best_f1

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json."""
        content = self._headline() | {f"{kind}_ap_by_class": s.ap_by_class for kind, s in self.scores.items()}
        content |= {f"{kind}_ap_interval": bounds and list(bounds) for kind, bounds in self.intervals().items()}
        content |= {"images": len(self.images), "max_detections": self.truth.max_detections}
        sources = {name: _metrics(scores) for name, scores in self.by_source.items()}
        return content | ({"sources": sources} if sources else {})

    def as_metrics(self) -> dict[str, float]:
        """The keys of a validation's row in metrics.jsonl. A metric without any truth is left out."""
        flat = self.own | {name: value for name, value in self._headline().items() if value is not None}
        for kind, scores in self.scores.items():
            flat |= {f"{kind}_ap/{name}": value for name, value in scores.ap_by_class.items()}
        for source, by_kind in self.by_source.items():
            flat |= {f"{source}/{key}": value for key, value in _metrics(by_kind).items()}
        return {f"val/{key}": value for key, value in flat.items() if value is not None}


def _metrics(by_kind: dict[str, Scores]) -> dict[str, Any]:
    return {f"{kind}_{name}": value for kind, scores in by_kind.items() for name, value in scores.metrics.items()}
