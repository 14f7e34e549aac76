"""Which of a trained model's classes each of the dataset's classes starts from.

The model is shown windows around a few training objects of each class, and the class whose detections lie on them
gives its rows. Neither the seed nor the devices play a part: it runs once, on the CPU, before the ranks start.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.datasets.numbering import matching_classes
from detfit.images.decoding import UnreadableImageError
from detfit.loading.augment import TransformParams
from detfit.loading.samples import SampleReader
from detfit.messages import progress_bar
from detfit.models.detector import Detector
from detfit.planning.rules import Choice
from detfit.planning.sizes import shipped
from detfit.structures.batches import Batch, Sample
from detfit.structures.geometry import Resize

_WINDOW = 512
_OBJECT_SHARE = 0.8  # of a window's side, the most that its object takes
_WINDOWS_OF_A_CLASS = 8
_WINDOWS = (24, 96)  # in all: the usual limit, and that for many unknown classes
_LEAST_IOU = 0.5
_LEAST_MEAN_SCORE = 0.1
# What a name counts for, in objects found with certainty. It decides a tie, and for a class with few objects.
_SAME_NAME, _SYNONYM = 3.0, 2.0


class Pairing(NamedTuple):
    choice: Choice  # `init_classes`, with the pairs that equal names would not give
    mean_score: float  # of the model on the objects, by class; 0 unless each class has one of the model's to itself


def pair_classes(
    dataset: Dataset, known: Sequence[str], model: Detector | None, resize: Resize, trust_names: bool
) -> Pairing:
    """`model` detects the `known` classes.

    Without a model, names alone decide. With `trust_names`, a class that the model knows by name keeps its rows.
    """
    classes, by_name = dataset.classes, matching_classes(dataset.classes, known)
    names = _SYNONYM * _are_synonyms(classes, known)
    names[list(by_name), list(by_name.values())] = _SAME_NAME
    open_labels = [label for label in range(len(classes)) if not (trust_names and label in by_name)]
    scores, counts = np.zeros(names.shape), np.zeros(len(classes))
    if model is not None:
        rows = _examples(dataset.splits["train"], open_labels, by_name)
        scores, counts = _overlaps(model, _windows(dataset, rows, resize), resize, names.shape)

    pairs, reasons, starts = [], [], dict(by_name)
    means = scores / counts.clip(min=1)[:, None]
    votes = np.where((means >= _LEAST_MEAN_SCORE) | (names > 0), scores + names, 0)
    for label in open_labels:
        best = int(votes[label].argmax())
        if votes[label, best] and best != by_name.get(label):
            starts[label] = best
            pairs.append([classes[label], known[best]])
            seen = means[label, best] >= _LEAST_MEAN_SCORE
            how = f"mean score {means[label, best]:.2f} on {counts[label]:.0f} objects" if seen else "by name"
            reasons.append(f"{classes[label]} starts as the model's {known[best]} ({how})")
    choice = Choice({"init_classes": pairs}, "; ".join(reasons))
    present = np.unique(dataset.splits["train"].objects.labels).tolist()
    if not counts.any() or len({starts[label] for label in present if label in starts}) < len(present):
        return Pairing(choice, 0.0)
    return Pairing(choice, float(np.mean([means[label, starts[label]] for label in present if counts[label]])))


def _are_synonyms(classes: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """(C, K) bool."""

    def word(name: str) -> str:
        return re.sub(r"[\W_]+", "", name.casefold()).removesuffix("s") or name

    meanings = {word(name): word(group[0]) for group in shipped("synonyms.yaml") for name in group}
    own, others = ([meanings.get(word(name), word(name)) for name in names] for names in (classes, known))
    return np.array(own)[:, None] == np.array(others)


def _examples(split: Split, labels: Sequence[int], named: Collection[int]) -> list[int]:
    """Rows of objects, each class in turn. The classes that the model has no name for come first."""
    objects = split.objects
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(~objects.crowd))
    shuffled_labels = objects.labels[shuffled]

    def in_turns(chosen: list[int]) -> Iterator[int]:
        by_class = (shuffled[shuffled_labels == label][:_WINDOWS_OF_A_CLASS].tolist() for label in chosen)
        return (row for row in chain.from_iterable(zip_longest(*by_class)) if row is not None)

    unknown = [label for label in labels if label not in named]
    rows = [*in_turns(unknown), *in_turns([label for label in labels if label in named])]
    return rows[: np.clip(2 * len(unknown), *_WINDOWS)]


def _windows(dataset: Dataset, rows: list[int], resize: Resize) -> Iterator[Sample]:
    """Around each object, at the run's scale or as much smaller as it needs to fit."""
    split, side = dataset.splits["train"], _window_side(resize)
    reader = SampleReader(split, dataset.apply_exif, tiled=bool(resize.tile))
    with progress_bar("pairing classes", len(rows), "window") as bar:
        for row in rows:
            position = int(split.objects.images[row])
            original = split.size(position)
            corner, extent = split.objects.boxes[row].reshape(2, 2)[:, ::-1] / original
            usual = np.array(resize.resized(original))
            scale = min(1, max(_OBJECT_SHARE * side / (extent * usual).max(), side / usual.max()))
            height, width = resized = resize.resized(original, scale)
            size = min(height, side), min(width, side)
            centred = (corner + extent / 2) * resized - np.divide(size, 2)
            top, left = centred.round().clip(0, np.subtract(resized, size)).astype(int).tolist()
            with suppress(UnreadableImageError):  # training names it
                yield reader.sample(position, TransformParams(resized, size, top, left, antialias=resize.antialias))
            bar.update()


def _window_side(resize: Resize) -> int:
    """A model that stretches its images picks its queries from a canvas of its own size."""
    return resize.size if resize.rule == "stretch" else min(resize.size, _WINDOW)


@torch.no_grad()
def _overlaps(
    model: Detector, windows: Iterator[Sample], resize: Resize, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """(C, K) sums over each class's objects of the best score that a known class has on the object, and (C,) counts."""
    scores, counts, side = np.zeros(shape), np.zeros(shape[0]), _window_side(resize)
    for window in windows:
        (found,) = model.predict(Batch.collate([Sample(window.image, 0)], resize.padded([(side, side)])))
        assert window.target is not None and found.scores is not None
        boxes, labels = torch.as_tensor(window.target.boxes).float(), np.asarray(window.target.labels)
        on_object = found.scores * (box_iou(boxes, found.boxes) >= _LEAST_IOU)
        best = torch.zeros(len(boxes), shape[1]).scatter_reduce(1, found.labels.expand_as(on_object), on_object, "amax")
        np.add.at(scores, labels, best.numpy())
        np.add.at(counts, labels, 1)
    return scores, counts
