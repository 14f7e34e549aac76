"""The classes of public datasets that come without a file of names."""

import re
from collections.abc import Collection, Sequence

from detfit.datasets.class_masks.legends import Entry, Legend

_VOC = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable",
    "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
_CAMVID = (
    "sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "cyclist", "void",
)  # fmt: skip
# By labelId. The benchmark scores those without a star, and numbers them from 0 as trainIds.
_CITYSCAPES = (
    "*unlabeled", "*ego vehicle", "*rectification border", "*out of roi", "*static", "*dynamic", "*ground", "road",
    "sidewalk", "*parking", "*rail track", "building", "wall", "fence", "*guard rail", "*bridge", "*tunnel", "pole",
    "*polegroup", "traffic light", "traffic sign", "vegetation", "terrain", "sky", "person", "rider", "car", "truck",
    "bus", "*caravan", "*trailer", "train", "motorcycle", "bicycle",
)  # fmt: skip


def standard_legend(masks: Sequence[str], values: Collection[int]) -> Legend | None:
    """By the names of the files. Many datasets borrow the folders of these, and have other classes."""

    def are_called(pattern: str) -> bool:
        return all(re.search(pattern, mask, re.IGNORECASE) for mask in masks)

    if are_called(r"_gt(fine|coarse)_labeltrainids\."):
        return _numbered("Cityscapes", [name for name in _CITYSCAPES if not name.startswith("*")])
    if are_called(r"_gt(fine|coarse)_labelids\."):
        void = frozenset(name[1:] for name in _CITYSCAPES if name.startswith("*"))
        return _numbered("Cityscapes", [name.lstrip("*") for name in _CITYSCAPES])._replace(void=void)
    has_all_of_voc = set(values) == {*range(len(_VOC)), 255} and are_called("segmentationclass")
    if has_all_of_voc or are_called(r"segmentationclass.*/20(0[789]|1[012])_\d{6}\."):
        return Legend("Pascal VOC", [Entry(name, value, _voc_colour(value)) for value, name in enumerate(_VOC)])
    if max(values, default=0) == len(_CAMVID) - 1 and are_called("(0001TP|0006R0|0016E5|Seq05VD)_"):
        return _numbered("CamVid", _CAMVID)
    if are_called(r"ADE_(train|val)_\d+\."):
        return Legend("ADE20K", [Entry("unlabelled", 0)], is_complete=False)
    return None


def _numbered(dataset: str, names: Sequence[str]) -> Legend:
    return Legend(dataset, [Entry(name, value) for value, name in enumerate(names)])


def _voc_colour(value: int) -> int:
    """The value's bits go to red, green and blue in turn, from the highest bit of each down."""
    return sum((value >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))
