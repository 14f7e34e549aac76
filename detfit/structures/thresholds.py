"""The least scores at which detections are kept."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from detfit.structures.rows import Row


@dataclass(frozen=True)
class Thresholds:
    common: float
    by_label: Mapping[int, float] = field(default_factory=dict)  # of the classes that have their own

    @property
    def least(self) -> float:
        return min([self.common, *self.by_label.values()])

    def of(self, row: Row) -> float:
        return self.by_label.get(row["category_id"], self.common)

    def kept(self, rows: Iterable[Row]) -> list[Row]:
        """Scores are float32, and one of them may have been chosen as the threshold."""
        return [row for row in rows if row["score"] >= np.float32(self.of(row))]
