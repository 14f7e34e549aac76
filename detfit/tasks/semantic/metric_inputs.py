"""What a user's own metric gets: a tensor of labels for each image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from detfit.datasets.index import Split
from detfit.structures.rows import Row, by_image
from detfit.tasks.own_metrics import MetricInputs
from detfit.tasks.semantic.label_map import NO_CLASS, LabelMap
from detfit.tasks.semantic.predictions import label_map_of
from detfit.tasks.semantic.targets import truth_of

_FORM = f"an (H, W) tensor of labels for each image, in whose truth ignored pixels are {NO_CLASS}"


def metric_inputs(split: Split, rows: list[Row], images: list[int]) -> MetricInputs:
    found, class_count = by_image(rows), len(split.sources[0].category_ids)
    # A prediction has a class everywhere. Where the dataset does not know that class, the first stands in.
    predicted = _Labels(images, lambda at: label_map_of(found[at], split.size(at)), np.r_[:class_count, 0])
    true = _Labels(images, lambda at: truth_of(split, at), np.r_[:class_count, NO_CLASS])
    return MetricInputs(predicted, true, _FORM, lambda labels: labels[None])


@dataclass(frozen=True)
class _Labels(Sequence[torch.Tensor]):
    """An image's pixels are drawn when they are asked for, so the split's are never all held."""

    positions: list[int]
    label_map: Callable[[int], LabelMap]
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return _Labels(self.positions[number], self.label_map, self.values)
        return torch.from_numpy(self.label_map(self.positions[number]).pixels(self.values).copy())
