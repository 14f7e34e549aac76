"""Everything that one evaluation found, and its forms in metrics.json and metrics.jsonl."""

from dataclasses import dataclass
from typing import Any

from detfit.evaluation.errors import Errors
from detfit.evaluation.scoring import Scores, Truth
from detfit.structures import Row


@dataclass(frozen=True)
class Evaluation:
    truth: Truth
    predictions: list[Row]
    images: list[int]  # those that were scored
    scores: dict[str, Scores]  # by kind: bbox, segm
    by_source: dict[str, dict[str, Scores]]  # empty unless the dataset is combined
    errors: Errors

    def _headline(self) -> dict[str, Any]:
        return _metrics(self.scores) | {"best_f1": self.errors.f1, "best_f1_threshold": self.errors.threshold}

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json."""
        content = self._headline() | {f"{kind}_ap_by_class": s.ap_by_class for kind, s in self.scores.items()}
        content |= {"images": len(self.images), "max_detections": self.truth.max_detections}
        sources = {name: _metrics(scores) for name, scores in self.by_source.items()}
        return content | ({"sources": sources} if sources else {})

    def as_metrics(self) -> dict[str, float]:
        """The keys of a validation's row in metrics.jsonl. A metric without any truth is left out."""
        flat = self._headline()
        for kind, scores in self.scores.items():
            flat |= {f"{kind}_ap/{name}": value for name, value in scores.ap_by_class.items()}
        for source, by_kind in self.by_source.items():
            flat |= {f"{source}/{key}": value for key, value in _metrics(by_kind).items()}
        return {f"val/{key}": value for key, value in flat.items() if value is not None}


def _metrics(by_kind: dict[str, Scores]) -> dict[str, Any]:
    return {f"{kind}_{name}": value for kind, scores in by_kind.items() for name, value in scores.metrics.items()}
