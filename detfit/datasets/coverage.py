"""Making each image's labels complete, so that no object that is there is learnt as background."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from pycocotools import mask as coco_mask

from detfit.datasets.formats.names import folder_of, words
from detfit.datasets.formats.raw import RawObject, RawSplit, ids_from_files
from detfit.datasets.formats.shapes import box_around
from detfit.datasets.problems import Problems

Paths = list[str | None]  # of the raw images; None for one that is left out

_MOST_NEGATIVES = 0.2  # twice what YOLO's guides advise
_LARGE_FOLDER = 10
_NEGATIVE_WORDS = {"background", "backgrounds", "bg", "negative", "negatives", "neg", "empty"}
_MOST_LOST = 0.1
_SAME_OBJECT_IOU = 0.5


def merge_records(raw_split: RawSplit, paths: Paths, problems: Problems) -> Paths:
    """Gives the first record of an image the objects of all, as from a folder of labels for each class."""
    if not problems.repairs("shared_image"):
        return paths
    first: dict[str, int] = {}
    merged = [first.setdefault(path, position) if path else position for position, path in enumerate(paths)]
    shared = {kept for position, kept in enumerate(merged) if kept != position}
    if not shared:
        return paths
    problems.add_many("shared_image", len(shared), (raw_split.images[kept].file for kept in sorted(shared)))
    by_image = defaultdict(list)
    for item in raw_split.objects:
        if merged[item.image] in shared:
            by_image[merged[item.image]].append(item)
    sizes = {
        (kept, image.height, image.width) for image, kept in zip(raw_split.images, merged, strict=True) if image.width
    }
    conflicts = {kept for kept, count in Counter(kept for kept, *_ in sizes).items() if count > 1}
    conflicts |= {kept for kept, items in by_image.items() if _disagree(items)}
    problems.add_many(
        "conflicting_records", len(conflicts), (raw_split.images[kept].file for kept in sorted(conflicts))
    )
    for item in raw_split.objects:
        item.image = merged[item.image]
    raw_split.maybe_unopened = [position for position in raw_split.maybe_unopened if merged[position] not in by_image]
    raw_split.lost_objects = [merged[position] for position in raw_split.lost_objects]
    if not raw_split.has_ids:  # the stems repeated, so the records' paths stood in for them
        for position, own in zip(first.values(), ids_from_files(list(first)), strict=True):
            if own not in first:
                raw_split.images[position] = raw_split.images[position]._replace(id=own)
    return [path if kept == position else None for position, (path, kept) in enumerate(zip(paths, merged, strict=True))]


def leave_out_unlabelled(raw_split: RawSplit, paths: Paths, root: str, split: str, problems: Problems) -> Paths:
    """Settles the images whose labels may be missing, in whole or in part."""
    files = {position: path.removeprefix(f"{root}/") for position, path in enumerate(paths) if path}
    left_out = {*_unlabelled(raw_split, files, split, problems), *_partly_labelled(raw_split, files, problems)}
    return [None if position in left_out else path for position, path in enumerate(paths)]


def _unlabelled(raw_split: RawSplit, files: dict[int, str], split: str, problems: Problems) -> Sequence[int]:
    empty = [
        at for at in (raw_split.empty_images() if raw_split.from_cvat else raw_split.maybe_unopened) if at in files
    ]
    if "unused_labels" in problems.counts:  # which is the cause, and has its own remedies
        return empty if problems.repairs("unused_labels") else ()
    if empty and len(empty) == len(files) and split != "train" and problems.repairs("unlabelled_split"):
        problems.add("unlabelled_split", split)
        return empty
    doubtful = [position for position in empty if not _is_called_negative(files[position])]
    folders = Counter(folder_of(files[position]) for position in doubtful)
    totals = Counter(map(folder_of, files.values())) if doubtful else Counter()
    has_unopened_folder = any(count == totals[folder] >= _LARGE_FOLDER for folder, count in folders.items())
    is_many = len(doubtful) > max(1, _MOST_NEGATIVES * len(files)) or has_unopened_folder
    # The user's word also holds for a split in which they are few.
    kind = "unlabelled_images" if is_many or problems.repairs("unlabelled_images") else "missing_labels"
    problems.add_many(kind, len(doubtful), (files[position] for position in doubtful))
    return doubtful if problems.repairs(kind) else ()


def _is_called_negative(file: str) -> bool:
    return not _NEGATIVE_WORDS.isdisjoint(words(folder_of(file).rpartition("/")[2]))


def _partly_labelled(raw_split: RawSplit, files: dict[int, str], problems: Problems) -> Sequence[int]:
    lost = [position for position in raw_split.lost_objects if position in files]
    if problems.repairs("lost_objects") or len(lost) > max(1, _MOST_LOST * (len(lost) + len(raw_split.objects))):
        problems.add_many("lost_objects", len(lost), (files[position] for position in dict.fromkeys(lost)))
    return lost if problems.repairs("lost_objects") else ()


def _disagree(items: list[RawObject]) -> bool:
    """Whether two records have nearly, and not exactly, the same object."""
    boxes = np.nan_to_num([_box(item) for item in items])
    records, classes = np.array([(item.image, item.category) for item in items]).T
    overlap = coco_mask.iou(boxes, boxes, [0] * len(items)) >= _SAME_OBJECT_IOU
    differ = (boxes[:, None] != boxes).any(axis=2)
    return bool((overlap & differ & (records[:, None] != records) & (classes[:, None] == classes)).any())


def _box(item: RawObject) -> Sequence[float]:
    points = array("d", b"".join(item.polygons))
    return box_around(points[::2], points[1::2]) if len(points) > 1 else item.box
