"""Every kind of problem that the intake knows, with its severity. docs/data.md describes them for users."""

import enum
from functools import partial
from typing import NamedTuple


class Severity(enum.Enum):
    REPAIRED = "repaired"  # unambiguous, so it is fixed and counted
    NOTED = "noted"  # the result is right either way
    REFUSED = "refused"  # the result would probably be wrong


class Kind(NamedTuple):
    severity: Severity
    message: str  # follows the count
    repair: str = ""  # what naming the kind in data.repair does, if it can be named there
    ignore: str = ""  # the same for data.ignore_problems


_repaired = partial(Kind, Severity.REPAIRED)
_noted = partial(Kind, Severity.NOTED)
_refused = partial(Kind, Severity.REFUSED)

_FILES = {
    "legacy_encoding": _noted("files are not Unicode, so their encoding was guessed. UTF-8 needs no guess"),
    "unread_file": _noted("files look like annotations, but were not read"),
    "unused_file": _noted(
        "annotation files belong to no split, and were not read. Add them with data.val.annotations, "
        "data.test.annotations or data.sources"
    ),
    "other_format": _noted("other formats were found too, and were not read. To choose one, set"),
    "output_folder": _noted(
        "folders were written by detfit, and their images are left out. To read one, give it in data.sources"
    ),
    "misnamed_labels": _repaired(
        "folders of labels do not mirror their images' folder, and were matched by file names"
    ),
    "unused_labels": _refused(
        "folders have labels for images that have none in the `labels` folder that mirrors `images`. Move them there",
        repair="leave those images out",
        ignore="take those images as having no objects",
    ),
    "other_class_list": _refused(
        "class lists differ from the one that was read. If each is for its own images, give their folders in "
        "data.sources",
        ignore="use the first list for all images",
    ),
    "count_without_names": _repaired(
        "YAML files count the classes (nc) and do not name them; the names are from a class list, or else numbers",
        ignore="pass over such files",
    ),
}

_SPLITS = {
    "absent_split": _noted("declared splits do not exist, and were left out"),
    "unlabelled_split": _repaired(
        "validation or test splits have no labels at all, and were left out", ignore="take their images as negatives"
    ),
    "no_training_split": _noted(
        "sources declare only a validation or a test split, and are never trained on", ignore="train on such a split"
    ),
    "val_is_train": _repaired(
        "YAML files give the training images for validation too, which counts as having no validation split",
        ignore="take them as a validation split",
    ),
    "split_by_folder": _repaired(
        "images or exports lie in the folder of a validation or test split, and were put in that split",
        ignore="go by the annotations alone",
    ),
    "foreign_image": _noted("training images lie in a folder whose name suggests validation or test"),
    "in_two_splits": _noted("training images are in the validation or test split too"),
    "leaked_image": _repaired("training images have a copy in the validation or test split, and are not trained on"),
}

_IMAGES = {
    "missing_image": _repaired("images are missing or ambiguous, and are skipped"),
    "unreadable_image": _repaired("images cannot be read, and are skipped"),
    "relocated_image": _repaired("images were found under another path, letter case or extension"),
    "garbled_name": _repaired(
        "images were found under a name that a zip file's code page or a no-break space has changed",
        ignore="take them as missing",
    ),
    "rescaled_image": _repaired("images differ in scale from their declared size, and are scaled to it"),
    "derived_size": _repaired("images had no declared size; it was read from the file"),
    "repeated_image": _repaired("images are listed twice, and are used once"),
    "shared_image": _repaired(
        "images are described by several records, whose objects were put together",
        ignore="use such an image once for each record",
    ),
    "conflicting_records": _refused(
        "images are described by several records that differ on the same object or on the size, as two annotators' "
        "do. Choose one set with data.train.annotations",
        ignore="keep the objects of all records",
    ),
    "unannotated_image": _noted(
        "images have no annotations in any split, and are left out. To train on one as a negative, give it an empty "
        "annotation"
    ),
    "missing_labels": _noted("images have no labels, and are few enough to be negatives"),
    "unlabelled_images": _refused(
        "images have no labels, and their format cannot tell an image without objects from one that nobody has opened",
        repair="leave them out",
        ignore="take them as having no objects",
    ),
    "unfinished_task": _repaired("tasks were skipped or never annotated, and are left out"),
    "unopened_task": _repaired(
        "rows are of tasks that were never annotated, and are left out", ignore="take them as having no objects"
    ),
    "several_annotations": _repaired(
        "tasks have several annotations and no ground truth; the last that has regions was read",
        ignore="read the last even if it is empty, and every row of a flat export",
    ),
    "several_images": _repaired(
        "tasks have several images, and each was read with its own regions", ignore="put all regions on the first"
    ),
    "unmatched_images": _refused(
        "tasks do not say which of the several images in a task a region is on. Export as JSON, with each <Image> "
        "named as its field is",
        ignore="put all regions on the first image",
    ),
    "deep_image": _repaired("sampled images are not 8-bit, and are scaled by data.pixel_range so that none is dark"),
    "fourth_band": _repaired(
        "sampled images have a second or fourth channel that is marked as alpha and is hardly ever opaque. It is "
        "taken for a band, and data.bands picks up to three"
    ),
    "many_bands": _noted(
        "sampled images have other bands or pages than a picture has, and data.bands picks up to three"
    ),
    "mostly_flat": _noted("sampled pictures with objects, which is most, are nearly one colour in their files"),
    "wrong_scaling": _refused(
        "sampled images do not fit data.pixel_range or data.bands, and would be shown wrongly",
        ignore="show them so",
    ),
}

_CLASSES = {
    "parent_category": _repaired("unused parent categories were dropped"),
    "placeholder_class": _repaired("classes stand for the background and have no objects, and were dropped"),
    "merged_category": _repaired("categories share a name with another, and were merged"),
    "respelled_class": _repaired(
        "class names differ only in spaces, separators or letter case from the name that they were given",
        ignore="keep each spelling as a class",
    ),
    "numbered_classes": _refused(
        "classes look like numbered objects of one class, since each image counts them from the start",
        repair="take the numbers off",
        ignore="keep each as a class",
    ),
    "several_labels": _repaired(
        "regions have several labels, which make one class in alphabetical order", ignore="keep the written order"
    ),
    "sided_classes": _refused(
        "classes seem to have a side, and a flip would swap left for right. Set augment.flip=0, or name the pairs as "
        "augment.flip_pairs=[[left_hand,right_hand]]",
        ignore="flip them under the same label",
    ),
    "unnamed_class": _noted('annotation sets name no class, so their objects are called "object"'),
    "guessed_class": _refused(
        "files do not say which attribute or column is the class. Name it with data.class_field",
        ignore="go by the guess",
    ),
}

_OBJECTS = {
    "orphan_annotation": _repaired("annotations belong to no listed image, and were dropped"),
    "unsupported_shape": _noted(
        "shapes are points, lines or of another kind that cannot be trained on, and were dropped"
    ),
    "unlabelled_shape": _repaired("shapes have no class, and were dropped"),
    "lost_objects": _refused(
        "objects, which is over a tenth, have no class or a shape that cannot be read, and would be learnt as "
        "background",
        repair="leave their images out",
        ignore="drop those objects alone",
    ),
    "ignored_shape": _repaired("shapes are labelled __ignore__, and were dropped"),
    "duplicate": _repaired("objects are exact duplicates of another, and were dropped"),
    "duplicate_annotation": _repaired(
        "annotations are exact duplicates of another but for their id, and were dropped",
        ignore="count each, as pycocotools does",
    ),
    "box_only": _noted("objects have a box and no mask, and train the boxes only"),
    "crowd": _noted(
        "objects are marked iscrowd=1, and are neither trained on nor scored, as they are with "
        "data.crowd_as_objects=true"
    ),
    "mostly_crowd": _refused(
        "masks are marked iscrowd=1, as CVAT marks all that are painted, and would not be trained on. If they are "
        "ordinary objects, set data.crowd_as_objects=true",
        ignore="keep them as crowd regions",
    ),
}

_BOXES = {
    "keypoints": _repaired("rows have keypoints after their box; only the box was read"),
    "extra_columns": _repaired("rows end in extra columns, such as a confidence or a track id, which were ignored"),
    "keypoints_or_polygon": _refused(
        "rows fit both a polygon and a box with keypoints", repair="read them as boxes", ignore="read them as polygons"
    ),
    "rotated_box": _repaired("boxes have a rotation, and became the upright box around them"),
    "four_corners": _repaired(
        "rows have more than two corners; four became the box around them, and others a polygon",
        ignore="read only two corners",
    ),
    "angle_column": _refused(
        "boxes have an angle, and the table does not give its unit and direction",
        repair="turn each box about its centre by that many degrees clockwise",
        ignore="read the boxes as upright",
    ),
    "fractional_box": _repaired("objects are in fractions of the image, and were scaled to pixels"),
    "corner_box": _repaired("boxes are corners [x1, y1, x2, y2] by their bbox_mode or area, and were read so"),
    "corners_or_sides": _refused(
        "boxes should be [x, y, width, height], but look like corners",
        repair="read them as [x1, y1, x2, y2]",
        ignore="read them as [x, y, width, height]",
    ),
    "centres_or_corners": _refused(
        "boxes fit their images only if x, y is the centre",
        repair="take x, y as the centre",
        ignore="take x, y as the top left corner",
    ),
    "negative_extent": _repaired(
        "boxes have a negative width or height, as when drawn from the far corner, and were turned around",
        ignore="drop them",
    ),
    "derived_box": _repaired("boxes were missing, and were derived from their masks"),
    "recomputed_box": _repaired("boxes contradict their masks, and were recomputed"),
    "clipped_box": _repaired("boxes reach past the image, and were clipped"),
    "empty_box": _repaired("objects have no area inside the image, and were dropped"),
    "mostly_tiny": _refused(
        "boxes, which is most, are under a pixel wide or high. Check the units of the coordinates",
        ignore="use them as they are",
    ),
    "mostly_clipped": _refused(
        "boxes, which is most, lie largely outside their image or have no area. Check the order and units of the "
        "coordinates, and whether the images were resized",
        ignore="clip them",
    ),
}

_MASKS = {
    "bad_polygon": _repaired("polygons have under three points or impossible coordinates, and were dropped"),
    "bad_rle": _repaired("RLE masks are empty, damaged or not the size of their image, and were dropped"),
    "cut_hole": _repaired("polygons have a hole by their area, which was cut out"),
    "inner_part": _repaired("polygons have a part inside another, which was cut out as a hole", ignore="fill it"),
    "filled_hole": _noted("polygons have a part inside another, which is filled, as their area says"),
    "background_shape": _repaired(
        "shapes are labelled background, and were cut out of the objects under them", ignore="keep them as a class"
    ),
    "mask_background": _repaired(
        "masks have another background than 0, by the colour along their edges", ignore="take that colour for an object"
    ),
    "palette_255": _repaired(
        "masks have an object at 255 of their palette, where Pascal VOC has its void", ignore="take 255 as void"
    ),
    "class_masks": _repaired(
        "masks take their classes from a class mask and its list of labels", ignore='call their objects "object"'
    ),
    "separate_regions": _refused(
        "sampled masks have one value for separate regions, as masks of whole classes do. To train on them as a class "
        "for each pixel, add +experiment=semantic",
        repair="make an object of each region",
        ignore="make an object of each value",
    ),
    "smoothed_mask": _refused(
        "masks have many values that cover only thin lines, as smoothing and JPEG leave",
        repair="make each binary, halfway between its border's grey and the farthest",
        ignore="make an object of each value",
    ),
}

CLASS_MASKS = {
    "ignored_value": _noted("values are void, and are neither trained on nor scored. data.ignore_index chooses them"),
    "unused_class_list": _noted("class lists do not fit the masks' values, and were not used"),
    "unlisted_background": _noted("class lists do not name 0 or black, which is taken for the class background"),
    "first_class_is_0": _noted(
        "class lists name no background, and count from a 0 that covers most pixels. If 0 is the background, make that "
        "the list's first line"
    ),
    "other_masks": _noted("further sets of masks were not read. data.train.annotations chooses their folder"),
    "several_masks": _refused(
        "further sets of masks are for the same images. Choose a folder with data.train.annotations, or move them away",
        ignore="read the first",
    ),
    "unnamed_value": _refused(
        "values of the masks are not in the class list. Add them there, or to data.ignore_index",
        repair="ignore their pixels",
        ignore="make each a class",
    ),
    "numbered_objects": _refused(
        "masks seem to number their objects, since each counts from 1 without a gap",
        repair="make one class of all objects",
        ignore="take each value for a class",
    ),
    "unclear_255": _refused(
        "masks have 255, which could be void or the class that is 1 elsewhere",
        repair="make one class of 1 and 255",
        ignore="take 255 for void",
    ),
    "stray_value": _repaired(
        "masks have stray values, as JPEG and smoothing leave. Those became the likeliest class around them, or among "
        "indices are ignored",
        ignore="take every value for a class",
    ),
    "unclear_mask": _refused(
        "masks have over a quarter of their pixels far from any class's value, as photographs and probabilities do",
        ignore="give each pixel the likeliest class",
    ),
    "rescaled_mask": _repaired("masks differ from their image in scale, and the image is scaled to them"),
    "misshapen_mask": _refused(
        "masks have another shape than their image, and may have been stretched, cropped or turned",
        repair="stretch them to their image",
        ignore="leave those images out",
    ),
}

KINDS = _FILES | _SPLITS | _IMAGES | _CLASSES | _OBJECTS | _BOXES | _MASKS | CLASS_MASKS
