"""LabelMe: a JSON file beside each image. The parts of one object share a `group_id`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detfit.datasets.problems import Problems
from detfit.datasets.writers.records import Categories, LabelledImage, Splits
from detfit.datasets.writers.shapes import outlined_objects

IMAGES = "{split}"

_VERSION = "5.5.0"  # of LabelMe, which looks for one
_UNUSED = "classes have no objects, and LabelMe's files name only the classes that have some"


def write(root: Path, splits: Splits, categories: Categories, changes: Problems) -> None:
    used = set()
    for split, images in splits.items():
        for image in images:
            shapes = list(_shapes(image, categories.names, changes))
            used |= {shape["label"] for shape in shapes}
            content: dict[str, object] = {
                "version": _VERSION,
                "flags": {},
                "shapes": shapes,
                "imagePath": image.file,
                "imageData": None,
                "imageHeight": image.size[0],
                "imageWidth": image.size[1],
            }
            (root / split / image.file).with_suffix(".json").write_text(json.dumps(content) + "\n")
    unused = [name for name in categories.names if name not in used]
    changes.add_many(_UNUSED, len(unused), unused)


def _shapes(image: LabelledImage, names: list[str], changes: Problems) -> Iterator[dict[str, Any]]:
    for number, (row, rings) in enumerate(outlined_objects(image, changes), 1):
        x, y, width, height = row["bbox"]
        for points in [ring.tolist() for ring in rings] or [[[x, y], [x + width, y + height]]]:
            yield {
                "label": names[row["category_id"]],
                "points": points,
                "group_id": number if len(rings) > 1 else None,
                "description": f"score {row['score']:.3f}" if "score" in row else "",
                "shape_type": "polygon" if rings else "rectangle",
                "flags": {},
            }
