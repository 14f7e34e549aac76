"""One image's class for every pixel, from the probabilities of all its views. NumPy and Pillow only."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from detfit.images.views import View
from detfit.report.drawing import shapes_of_rows
from detfit.structures.detections import Detections
from detfit.structures.geometry import Size
from detfit.structures.rle import rle_edges, rle_of
from detfit.structures.rows import Row
from detfit.structures.run_lengths import area_of, bounds_of
from detfit.tasks import prediction
from detfit.tasks.semantic.drawing import draw
from detfit.tasks.semantic.label_map import NO_CLASS, LabelMap
from detfit.tasks.semantic.mask_images import mask_image

_STRIP_ROWS = 256  # an image is blended in strips, so that its classes' probabilities are never all held at full size


class _Probabilities(NamedTuple):
    """One view's, at the model's resolution. Only for the classes that win somewhere in it."""

    view: View
    by_label: dict[int, np.ndarray]
    cells_per_pixel: np.ndarray  # x, y

    def window(self, label: int, top: int, bottom: int) -> np.ndarray:
        """Over those rows of the image, and the view's own columns."""
        (x1, y1, x2, _), cells = self.view.region, self.by_label[label]
        box = np.multiply((0, top - y1, x2 - x1, bottom - y1), np.tile(self.cells_per_pixel, 2))
        inside = tuple(np.minimum(box, cells.shape[::-1] * 2).tolist())
        picture = Image.fromarray(cells.astype(np.float32))
        return np.asarray(picture.resize((x2 - x1, bottom - top), Image.Resampling.BILINEAR, inside))

    def weights(self, top: int, bottom: int) -> np.ndarray:
        """They fall towards the view's edges, where it has seen the least context, so that no seam shows."""
        x1, y1, x2, y2 = self.view.region
        return np.outer(_ramp(y2 - y1)[top - y1 : bottom - y1], _ramp(x2 - x1))


class Merger:
    def __init__(self, overlap: float) -> None:
        self._views: list[_Probabilities] = []

    def add(self, view: View, found: Detections, size: Size) -> None:
        assert found.masks is not None
        (x1, y1, x2, y2), masks = view.region, np.nan_to_num(found.masks)
        spanned = size[::-1] if found.mask_regions is None else found.mask_regions[0, 2:]
        cells_per_pixel = np.divide(size[::-1], (x2 - x1, y2 - y1)) * masks.shape[:0:-1] / spanned
        by_label = {int(found.labels[row]): masks[row].astype(np.float16) for row in np.unique(masks.argmax(axis=0))}
        self._views.append(_Probabilities(view, by_label, cells_per_pixel))

    def rows(self) -> list[Row]:
        """A row for each class that has pixels. Its score is their mean probability."""
        height, _ = size = self._views[0].view.original
        labels, totals = np.empty(size, np.uint16), np.zeros(1 + max(max(own.by_label) for own in self._views))
        for top in range(0, height, _STRIP_ROWS):
            labels[top : top + _STRIP_ROWS], probabilities = self._strip(top, min(height, top + _STRIP_ROWS))
            totals += np.bincount(labels[top : top + _STRIP_ROWS].ravel(), probabilities.ravel(), len(totals))
        rows = []
        for label, edges in LabelMap.of_pixels(labels).masks():
            x1, y1, x2, y2 = map(float, bounds_of(edges, height))
            row = {"image_id": self._views[0].view.position, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            score = min(1.0, float(totals[label] / area_of(edges)))
            rows.append(row | {"score": score, "segmentation": rle_of(edges, size)})
        return rows

    def _strip(self, top: int, bottom: int) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest class of each pixel in these rows, and its probability."""
        shape = bottom - top, self._views[0].view.original[1]
        parts, all_weights = [], np.zeros(shape, np.float32)
        for own in self._views:
            x1, y1, x2, y2 = own.view.region
            first, stop = max(top, y1), min(bottom, y2)
            if first < stop:
                place, weights = np.s_[first - top : stop - top, x1:x2], own.weights(first, stop)
                parts.append((own, first, stop, place, weights))
                all_weights[place] += weights
        labels, best = np.zeros(shape, np.uint16), np.full(shape, -1, np.float32)
        for label in sorted({label for own, *_ in parts for label in own.by_label}):
            blend = np.zeros(shape, np.float32)
            for own, first, stop, place, weights in parts:
                if label in own.by_label:
                    blend[place] += weights * own.window(label, first, stop)
            labels[blend > best] = label
            np.maximum(best, blend, out=best)
        return labels, best / all_weights


class Prediction(prediction.Prediction):
    """One image's class for every pixel. As detections, it has one mask for each class that is present."""

    @cached_property
    def labels(self) -> np.ndarray:
        """(H, W) int16, positions in the model's `classes`."""
        return self._label_map.pixels(np.r_[: len(self._classes), NO_CLASS].astype(np.int16))

    @property
    def area_by_class(self) -> dict[str, int]:
        """In pixels, zeros included."""
        areas = self._label_map.areas()
        return {name: areas[label] for label, name in enumerate(self._classes)}

    def to_mask(self) -> Image.Image:
        """With the values of the training masks, ready to be saved as a PNG."""
        return mask_image(self._label_map, self._category_ids, self._palette)

    def draw(self) -> Image.Image:
        return draw(self.image, shapes_of_rows(self._rows, self._label_map.size), self._classes)

    @cached_property
    def _label_map(self) -> LabelMap:
        return label_map_of(self._rows, (self.image.height, self.image.width))


def label_map_of(rows: list[Row], size: Size, ground: int = NO_CLASS) -> LabelMap:
    """Of one image's predicted rows. Where those of a results file overlap, the surer one counts."""
    masked = sorted((row for row in rows if row.get("segmentation")), key=lambda row: row["score"])
    edges = rle_edges([row["segmentation"] for row in masked])
    return LabelMap.painted([(row["category_id"], own) for row, own in zip(masked, edges, strict=True)], size, ground)


def _ramp(length: int) -> np.ndarray:
    places = np.arange(length, dtype=np.float32)
    return 1 + np.minimum(places, places[::-1])
