"""One evaluation as plain values for the page. A run keeps them in a file, so that its report stays whole."""

import base64
import io
from collections.abc import Iterable
from typing import Any

from PIL import Image

from detfit.datasets.dataset import Dataset
from detfit.evaluation.errors import by_image
from detfit.evaluation.result import Evaluation
from detfit.images.decoding import UnreadableImageError
from detfit.loading.samples import SampleReader
from detfit.report.drawing import draw, shapes_of_rows
from detfit.structures.geometry import Size
from detfit.structures.rows import Row

_WORST_IMAGES = 6
_PICTURE_SIDE = 440


def findings(evaluation: Evaluation, dataset: Dataset, split_name: str) -> dict[str, Any]:
    errors, split = evaluation.errors, dataset.splits[split_name]
    truth, found = by_image(evaluation.truth.rows), by_image(evaluation.predictions)
    worst, reader = [], SampleReader(split, dataset.apply_exif)
    for position in sorted(errors.by_image, key=lambda position: -sum(errors.by_image[position]))[:_WORST_IMAGES]:
        missed, false_alarms = errors.by_image[position]
        if not missed + false_alarms:
            break
        worst.append({"name": split.name(position), "missed": missed, "false_alarms": false_alarms})
        try:
            image = reader.image(position, _PICTURE_SIDE)
        except UnreadableImageError:  # as when a results file is scored without its images
            continue
        objects = [row for row in truth[position] if not row["iscrowd"]]
        sure = [row for row in found[position] if errors.threshold is not None and row["score"] >= errors.threshold]
        worst[-1]["pictures"] = [_picture(image, rows, split.size(position), dataset) for rows in (objects, sure)]
    return {
        "split": split_name,
        "images": len(evaluation.images),
        "classes": list(dataset.classes),
        "scores": {kind: vars(scores) for kind, scores in evaluation.scores.items()},
        "intervals": evaluation.intervals(),
        "threshold": errors.threshold,
        "threshold_is_given": errors.threshold_is_given,
        "precision": errors.precision,
        "recall": errors.recall,
        "f1": errors.f1,
        "confusion": [[*labels, count] for labels, count in errors.confusion.items()],
        "worst": worst,
    }


def _picture(image: Image.Image, rows: Iterable[Row], size: Size, dataset: Dataset) -> str:
    """A JPEG in base64."""
    scale = _PICTURE_SIDE / max(size)
    small = image.resize((max(1, round(size[1] * scale)), max(1, round(size[0] * scale))))
    file = io.BytesIO()
    draw(small, shapes_of_rows(rows, size, scale), dataset.classes).save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()
