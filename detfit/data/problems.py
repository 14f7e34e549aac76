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
    "shared_image": "images are described by more than one record, and are used once for each",
    "unannotated_image": "images have no annotations in any split, and are left out. To train on one as a negative, "
    "give it an empty annotation",
    "foreign_image": "training images lie in a validation or test folder. To keep them apart, divide the annotations",
    "in_two_splits": "training images are in the validation or test split too. Remove them from one of the two",
    "unfinished_task": "tasks were skipped or never annotated, and are left out",
    "several_annotations": "tasks have several annotations; the ground truth, or else the last, was read",
    "misnamed_labels": "folders of labels do not mirror their images' folder, and were matched by file names",
    "unused_labels": "folders have labels for images that count as empty. Move them to the `labels` folder that "
    "mirrors `images`",
    "missing_labels": "images have no label file, and count as empty",
    "orphan_annotation": "annotations belong to no listed image, and were dropped",
    "unsupported_shape": "shapes are points, lines or of another kind that cannot be trained on, and were dropped",
    "unlabelled_shape": "shapes have no class, and were dropped",
    "ignored_shape": "shapes are labelled __ignore__, and were dropped",
    "duplicate": "objects are exact duplicates of another, and were dropped",
    "kept_duplicate": "annotations are exact duplicates of another, and count twice, as in COCO's own tools",
    "keypoints": "rows have keypoints after their box; only the box was read",
    "extra_columns": "rows end in extra columns, such as a confidence or a track id, which were ignored",
    "keypoints_or_polygon": "rows were read as polygons, but also fit a box with keypoints. If they are that, add "
    "kpt_shape to data.yaml",
    "rotated_box": "boxes have a rotation, and became the upright box around them",
    "fractional_box": "objects are in fractions of the image, and were scaled to pixels",
    "corner_box": "boxes are corners [x1, y1, x2, y2] by their bbox_mode or area, and were read so",
    "corners_or_sides": "boxes were read as [x, y, width, height], but look like corners. If they are, give each "
    'annotation "bbox_mode": 0',
    "centres_or_corners": "boxes were read as [x, y, width, height], but fit their images only if x, y is the centre. "
    "If it is, subtract half of each side",
    "cut_hole": "polygons have a hole by their area, which was cut out",
    "filled_hole": "polygons have a part inside another, which is filled. If it is a hole, save the mask as RLE",
    "single_valued_mask": "masks have one value each, and so one object, however many regions it has",
    "smoothed_mask": "masks have many values that cover only thin lines, as smoothing leaves, and each is an object. "
    "Save them without smoothing or JPEG, and resize with the nearest neighbour",
    "bad_polygon": "polygons have under three points or impossible coordinates, and were dropped",
    "bad_rle": "RLE masks are empty, damaged or not the size of their image, and were dropped",
    "derived_box": "boxes were missing, and were derived from their masks",
    "recomputed_box": "boxes contradict their masks, and were recomputed",
    "clipped_box": "boxes reach past the image, and were clipped",
    "empty_box": "objects have no area inside the image, and were dropped",
    "mostly_tiny": "boxes, which is most, are under a pixel wide or high. Check the units of the coordinates",
    "mostly_clipped": "boxes, which is most, reach past their image or have no area in it. Check the order and units "
    "of the coordinates, and whether the images were resized",
    "mostly_flat": "sampled pictures with objects, which is most, are nearly flat: dark, white or one grey. Look at "
    "the samples that check draws, and at data.pixel_range and data.bands",
    "deep_image": "sampled images are not 8-bit, and could come out dark. They are scaled by data.pixel_range",
    "fourth_band": "sampled images have a second or fourth channel that is marked as alpha and is hardly ever opaque. "
    "It is taken for a band, and data.bands picks up to three",
    "many_bands": "sampled images have other bands or pages than a picture has, and data.bands picks up to three",
    "box_only": "objects have a box and no mask, and train the boxes only",
    "parent_category": "unused parent categories were dropped",
    "placeholder_class": "classes stand for the background and have no objects, and were dropped",
    "unnamed_class": 'annotation sets name no class, so their objects are called "object"',
    "guessed_class": "files have several region attributes, of which one was taken for the class. To choose one, "
    "call it `class`",
    "merged_category": "categories share a name with another, and were merged",
    "mostly_crowd": "objects are marked iscrowd=1 and are not trained on. If they are ordinary masks, as CVAT "
    "writes them, set data.crowd_as_objects=true",
    "absent_split": "declared splits do not exist, and were left out",
    "unused_file": "annotation files belong to no split, and were not read. Add them with data.val.annotations, "
    "data.test.annotations or data.sources",
    "other_class_list": "class lists differ from the one that was read. If each is for its own images, give their "
    "folders in data.sources",
    "unread_file": "files look like annotations, but were not read",
    "other_format": "other formats were found too, and were not read. To choose one, set",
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
