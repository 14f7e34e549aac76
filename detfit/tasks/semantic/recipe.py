"""The rules that plan a semantic run, in the order in which they run. configs/semantic_sizes.yaml has the budgets."""

import math

import numpy as np

from detfit.config.auto import AUTO
from detfit.datasets.index import Split
from detfit.planning.rules import (
    Choice,
    Settings,
    balance,
    flips,
    learning_rate,
    network,
    padded_side,
    schedule,
    validation,
)
from detfit.planning.sizes import Preset
from detfit.planning.statistics import Statistics
from detfit.structures.run_lengths import area_of
from detfit.tasks.semantic.targets import truth_of

_MEASURED_IMAGES = 100
_MOST_SHRINKING = 1.5  # beyond what the thin classes need, before tiles take the place of a smaller image
_MOST_ENLARGEMENT = 2
_SMALL_SHARE = 0.01  # of the pixels


def resolution(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """As small as leaves the thin classes a few pixels. Where no whole image of that size is affordable, tiles."""
    thickness, (least, most) = _thin_parts(data.train), preset.image_sizes
    needed = data.image_side * min(1, preset.small_object / thickness)
    size = settings["image_size"]
    if size == AUTO:
        size = padded_side(min(max(needed, least), most, _MOST_ENLARGEMENT * data.image_side))
    tile = settings["tiles.size"]
    if tile == AUTO:
        # A small image_size is a wish for speed, which tiles would undo.
        is_erased = needed > _MOST_SHRINKING * max(size, most)
        tile = padded_side(size * data.image_side / needed) if is_erased else None
    elif tile and settings["image_size"] == AUTO:
        size = padded_side(min(max(tile * needed / data.image_side, least), most))
    seen = thickness * size / (tile or data.image_side)
    reason = f"the thinnest classes are {thickness:.0f} pixels across, and then have {seen:.0f}"
    return Choice({"image_size": size, "tiles.size": tile}, reason)


def windows(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """Windows that are laid on a class, each class alike, show the small ones more often than their share would."""
    size, window = settings["image_size"], preset.windows[0]
    areas = np.bincount(data.train.objects.labels, data.train.objects.areas)
    is_small = areas[areas > 0].min() < _SMALL_SHARE * areas.sum()
    values = {"augment.scale": [0.7, 1.3], "augment.crop_at_object": 0.7 if is_small else 0.3}
    if window > 0.8 * size:
        return Choice(values | {"augment.crop": None}, "windows would save little")
    return Choice(
        values | {"augment.crop": math.floor(1000 * window / size) / 1000}, f"trains on windows of {window} pixels"
    )


def freezing(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """The first stages are the dearest to train and have the least to learn."""
    pretrained = any(settings.get(key) for key in ("backbone.pretrained", "backbone.weights", "model.encoder_weights"))
    if not (pretrained or settings["init_from"] or settings["backbone.unfreeze_at"]):
        return Choice(
            {"backbone.freeze": 0, "optim.backbone_lr_scale": 1.0}, "the backbone is not known to be pretrained"
        )
    rate = {"optim.backbone_lr_scale": preset.backbone_lr_scale}
    if "backbone.name" not in settings or "model._target_" in settings:
        return Choice({"backbone.freeze": 0} | rate, "this network need not declare stages")
    return Choice({"backbone.freeze": 2} | rate, "the backbone's first stages have little to learn")


RULES = (network, resolution, windows, flips, freezing, balance, schedule, learning_rate, validation)


def _thin_parts(split: Split) -> float:
    """How many pixels across a thin class is, at the usual image size: twice its area over its outline.

    A quarter of the classes are thinner, so that one class of specks does not set the cost of all.
    """
    areas, outlines = np.zeros((2, split.objects.labels.max() + 1))
    usual_side = np.median(split.images.sizes.max(axis=1))
    labelled = np.flatnonzero(split.objects_per_image())
    for position in labelled[:: math.ceil(len(labelled) / _MEASURED_IMAGES)].tolist():
        (height, width), truth = split.size(position), truth_of(split, position)
        scale = usual_side / max(height, width)
        for label, edges in truth.masks():
            beside = np.sort(np.r_[edges, edges + height])  # the pixels that differ from their neighbour in the row
            areas[label] += scale**2 * area_of(edges)
            outlines[label] += scale * (len(edges) + area_of(beside))
    return float(np.quantile(2 * areas[areas > 0] / outlines[areas > 0], 0.25, method="lower"))
