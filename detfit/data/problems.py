"""What the intake found in a dataset and what it did about it, grouped by kind."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

_MOST_EXAMPLES = 5

MESSAGES = {
    "missing_image": "images are missing or ambiguous, and are skipped",
    "unreadable_image": "images cannot be read, and are skipped",
    "relocated_image": "images were found under another path, letter case or extension",
    "rescaled_image": "images differ in scale from their declared size, and are scaled to it",
    "derived_size": "images had no declared size; it was read from the file",
    "repeated_image": "images are listed twice, and are used once",
    "missing_labels": "images have no label file, and count as empty",
    "orphan_annotation": "annotations belong to no listed image, and were dropped",
    "bad_polygon": "polygons have under three points or impossible coordinates, and were dropped",
    "bad_rle": "RLE masks are empty, damaged or not the size of their image, and were dropped",
    "derived_box": "boxes were missing, and were derived from their masks",
    "recomputed_box": "boxes contradict their masks, and were recomputed",
    "clipped_box": "boxes reach past the image, and were clipped",
    "empty_box": "objects have no area inside the image, and were dropped",
    "box_only": "objects have a box and no mask, and train the boxes only",
    "parent_category": "unused parent categories were dropped",
    "merged_category": "categories share a name with another, and were merged",
    "mostly_crowd": "objects are marked iscrowd=1 and are not trained on. If they are ordinary masks, as CVAT "
    "writes them, set data.crowd_as_objects=true",
    "absent_split": "declared splits do not exist, and were left out",
    "unused_file": "annotation files belong to no split, and were not read. Name one with data.train.annotations",
    "legacy_encoding": "files are not Unicode, so their encoding was guessed. If names look wrong, save as UTF-8",
    "leaked_image": "images, or their source images, are in training and also in validation or test",
}


@dataclass
class Problems:
    counts: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, kind: str, example: str) -> None:
        self.add_many(kind, 1, [example])

    def add_many(self, kind: str, count: int, examples: Iterable[str]) -> None:
        if count:
            self.counts[kind] = self.counts.get(kind, 0) + count
            kept = self.examples.setdefault(kind, [])
            kept.extend(islice(examples, _MOST_EXAMPLES - len(kept)))

    def extend(self, other: "Problems") -> None:
        for kind, count in other.counts.items():
            self.add_many(kind, count, other.examples[kind])

    @property
    def skipped_images(self) -> int:
        return self.counts.get("missing_image", 0) + self.counts.get("unreadable_image", 0)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "count": count, "message": MESSAGES[kind], "examples": self.examples[kind]}
            for kind, count in self.counts.items()
        ]

    def lines(self) -> list[str]:
        return [f"{row['count']} {row['message']}: {'; '.join(row['examples'])}" for row in self.rows()]
