"""The rules that turn a dataset's statistics into a recipe, in the order in which they run.

A rule reads `settings`, the flat config with the user's values and the earlier rules' choices. Of the values that it
returns, only those count whose keys are still `auto`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from detfit.config.auto import AUTO
from detfit.loading.flip_pairs import find_sides
from detfit.loading.step_plan import images_per_epoch, repeats_of
from detfit.messages import listing
from detfit.models.timm_backbones import is_plain_vit
from detfit.planning.sizes import Preset
from detfit.planning.statistics import Statistics
from detfit.structures.geometry import PAD_MULTIPLE, Resize

Settings = Mapping[str, Any]

_ERASED_PIXELS = 12  # an object under this covers less than three cells of the finest feature map
_MOST_ENLARGEMENT = 1.45  # beyond it, the finer feature grid no longer repays its cost
_LEAST_TILE = 640
_WINDOW_MARGIN = 1.1
_UNIFORM_SPREAD = 2.5
_ROOMY_SHARE = 0.6
_MOST_OBJECTS_TO_PASTE_ON = 16
_BALANCE = 0.5
_VALIDATION_SHARE = 0.1
_TRAINING_COST = 2.5  # of a pixel, in forward passes
_IMAGES_FOR_A_DOUBLE_BATCH = 20_000
_SMALL_FOR_A_DETECTOR = 16  # pixels; COCO's detectors find few objects under this
_MOST_ENLARGEMENT_FOR_A_DETECTOR = 2
_SPARE_QUERIES = 1.2
_MOST_QUERIES = 900


class Choice(NamedTuple):
    values: dict[str, Any]
    reason: str  # empty for what is not worth telling


Rule = Callable[[Settings, Statistics, Preset], Choice]


def network(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    return Choice(preset.network, f"the network of size={settings['size']}")


def masks(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    lacking = "the training or the validation images have no masks, so this run trains boxes only"
    return Choice({"model.masks": data.masks}, "" if data.masks else lacking)


def tiles(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """Tiles multiply the cost of a prediction, so they are only for images whose small objects would be erased."""
    given = settings["image_size"]
    # A small image_size is a wish for speed, which tiles would undo.
    side = preset.image_sizes[1] if given == AUTO else max(given, _LEAST_TILE)
    own, shrunk = data.small_side * data.image_side, data.small_side * side
    if shrunk >= _ERASED_PIXELS or data.image_side < 2 * side:
        return Choice({"tiles.size": None}, "")
    tile = min(padded_side(side * max(1, own / preset.small_object)), padded_side(data.image_side / 2))
    reason = f"at {side} pixels a whole image of {data.image_side} would shrink its small objects from {own:.0f} to "
    return Choice({"tiles.size": tile}, f"{reason}{shrunk:.0f} pixels")


def image_size(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """Large enough for the small objects, as far as the large ones still fit a window."""
    if preset.whole:
        return _size_for_detector(settings, data, preset.whole.resize, preset.image_sizes[1])
    side, small, large = _in_view(settings, data)
    wanted = preset.small_object / small
    if data.spread < _UNIFORM_SPREAD:  # no window is shrunk far, so a large object has to fit one with room around it
        wanted = min(wanted, max(_ROOMY_SHARE * preset.windows[0] / large, _ROOMY_SHARE * wanted))
    # A tile is not enlarged: there are many of them, and objects too large for one have the pass over the whole image.
    limits = [side] if settings["tiles.size"] else [_MOST_ENLARGEMENT * side, preset.windows[1] / large]
    size = padded_side(min(max(wanted, min(side, preset.image_sizes[0])), preset.image_sizes[1], *limits))
    return Choice({"image_size": size}, f"small objects then have {small * size:.0f} pixels, large {large * size:.0f}")


def _size_for_detector(settings: Settings, data: Statistics, own: Resize, most: int) -> Choice:
    """A trained detector is at its best at its own size, unless the objects are tiny or the images small."""
    side, small, _ = _in_view(settings, data)
    small_pixels = small * side
    if own.rule == "shortest" and not settings["tiles.size"]:
        side = round(np.median(data.train.images.sizes.min(axis=1)))
    size, reason = own.size, "the size that the model was trained at"
    if (larger := padded_side(min(_SMALL_FOR_A_DETECTOR * side / small_pixels, side, most))) > own.size:
        size, reason = (
            larger,
            f"at the model's {own.size}, small objects have {small_pixels * own.size / side:.0f} pixels",
        )
    # A model that stretches its images picks its queries among their patches, and needs enough of those.
    elif own.rule != "stretch" and (smaller := padded_side(_MOST_ENLARGEMENT_FOR_A_DETECTOR * side)) < own.size:
        size, reason = smaller, f"the model's {own.size} would only enlarge images of {side} pixels"
    return Choice({"image_size": size}, reason)


def windows(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """A window that holds an object teaches as much about it as the whole image, for a fraction of the pixels."""
    size, large = settings["image_size"], _in_view(settings, data)[2]
    window = padded_side(np.clip(_WINDOW_MARGIN * large * size, *preset.windows))
    # Classes that each have one size need no wide range of scales, and learn faster without it.
    scale = [0.4, 1.2] if data.spread >= _UNIFORM_SPREAD else [0.7, 1.2]
    # Negatives are background already, and so is most of a tiled image, so there the windows keep closer to objects.
    background = max(data.negatives, 0.5) if settings["tiles.size"] else data.negatives
    at_object = round(0.7 + 0.3 * background, 2)
    values = {
        "augment.scale": scale,
        "augment.crop": math.floor(1000 * window / size) / 1000,
        "augment.crop_at_object": at_object,
    }
    whole_images = values | {"augment.scale": [0.7, 1.2], "augment.crop": None}
    if preset.whole:
        return Choice(whole_images, "whole images, as the model was trained on")
    # A transformer detector attends to all that it is shown, so it has to train on views of that size too.
    if window > 0.8 * size or settings.get("model.kind") != "rcnn":
        return Choice(whole_images, "windows would save little")
    return Choice(values, f"trains on windows of {window} pixels")


def flips(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    pairs, lone = find_sides(data.classes)
    if settings["augment.flip_pairs"] != AUTO:
        paired = {name for pair in settings["augment.flip_pairs"] for name in pair}
        lone = [name for name in (*lone, *(name for pair in pairs for name in pair)) if name not in paired]
    values = {"augment.flip": 0.0 if lone else 0.5, "augment.flip_pairs": [list(pair) for pair in pairs]}
    if lone and settings["augment.flip"] == AUTO:
        return Choice(values, f"a mirror would mislabel {listing(lone)}")
    return Choice(values, "a mirror turns these classes into each other" if pairs else "")


def pasting(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """Pasted objects cost no further pixels, and show new heads more edges. A crowded window has enough of its own."""
    is_crowded = _crowd_in_window(settings, data) > _MOST_OBJECTS_TO_PASTE_ON
    if preset.whole or is_crowded or not (preset.copy_paste and settings["model.masks"]):
        return Choice({}, "")
    return Choice({"augment.copy_paste": preset.copy_paste}, "pastes objects from other images")


def anchors(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """The finest level's anchors, at stride 4, have to reach the small objects in the most shrunken window."""
    small = _in_view(settings, data)[1] * settings["image_size"] * settings["augment.scale"][0]
    scale = 2 if small < 6 else 4 if small < 48 else 8
    flat, usual, tall = data.shapes
    middle = 2.0 ** np.clip(round(math.log2(usual)), -2, 2)
    ratios = [max(min(flat, middle / 2), 0.1), middle, min(max(tall, 2 * middle), 10)]
    values = {"model.anchor_scale": scale, "model.anchor_ratios": [round(float(ratio), 2) for ratio in ratios]}
    return Choice(values, f"objects are {flat:.1f} to {tall:.1f} times as high as wide, from {small:.0f} pixels up")


def regions(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """A quarter of the regions are positives, and a crowded window should have one for most of its objects."""
    in_window = _crowd_in_window(settings, data)
    rois = int(np.clip(32 * math.ceil(in_window / 8), preset.regions, 2 * preset.regions))
    proposals = min(3 * preset.regions, 1000)
    values = {
        "model.rois_per_image": rois,
        "model.mask_rois_per_image": rois // 8,
        "model.proposals": proposals,
        "model.test_proposals": proposals,
    }
    return Choice(values, f"a crowded training image has about {math.ceil(in_window)} objects")


def queries(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """A query finds one object at most."""
    whole = preset.whole
    # A tile may be twice as crowded as its image.
    objects = math.ceil(data.most_objects * min(1, 2 * (_in_view(settings, data)[0] / data.image_side) ** 2))
    if whole is None or whole.queries is None or objects <= whole.queries:
        return Choice({"model.queries": None}, "")
    count = min(100 * math.ceil(_SPARE_QUERIES * objects / 100), _MOST_QUERIES)
    if whole.query_stride:
        count = min(count, int(settings["augment.scale"][0] * settings["image_size"] / whole.query_stride) ** 2)
    count = max(count, whole.queries)
    reason = f"the model has {whole.queries}, and an image has {objects} objects"
    if count < objects:
        reason += "; to find them all, set tiles.size or take an R-CNN"
    return Choice({"model.queries": count}, reason)


def fine_tuning(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    if preset.whole is None:
        return Choice({}, "")
    recipe = preset.whole.recipe
    return Choice(recipe.settings, f"from {recipe.publisher}'s recipe" if recipe.publisher else "for a trained model")


def freezing(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """The first stages are the dearest to train and have the least to learn."""
    pretrained = settings.get("backbone.pretrained") or settings.get("backbone.weights") or settings["init_from"]
    # The last stage sees the most context, which matters for objects that fill the picture or a window.
    large = _in_view(settings, data)[2] > min(0.5, 0.9 * preset.windows[0] / settings["image_size"])
    if not pretrained and not settings["backbone.unfreeze_at"]:
        values = {"backbone.freeze": 0, "optim.backbone_lr_scale": 1.0}
        return Choice(values, "the backbone is not known to be pretrained")
    freeze: object = 2
    scale, reason = preset.backbone_lr_scale, "the backbone's first stages have little to learn"
    if "backbone.name" not in settings:
        freeze, reason = 0, "your own backbone need not declare stages"
    elif settings["size"] == "small" and is_plain_vit(settings["backbone.name"]):
        freeze, reason = "all", "a ViT is slow to train on a CPU"
    elif settings["size"] == "small" and not large:
        freeze, reason = [2, -1], "objects of this size gain little from the backbone's first and last stages"
    return Choice({"backbone.freeze": freeze, "optim.backbone_lr_scale": scale}, reason)


def balance(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    repeated = int((repeats_of(data.train, _BALANCE, None) > 1).sum())
    reason = f"{repeated} images with rare classes are drawn more often" if repeated else ""
    return Choice({"data.balance": _BALANCE if repeated else 0.0}, reason)


def schedule(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """The budget is in pixels, so that a run takes about as long on any small dataset."""
    images = sum(images_per_epoch(data.train, repeats_of(data.train, settings["data.balance"], settings["tiles.size"])))
    batch_size = min(images, preset.batch_size * (2 if images > _IMAGES_FOR_A_DOUBLE_BATCH else 1))
    batch_size = batch_size if settings["batch_size"] == AUTO else settings["batch_size"]
    window = (settings["augment.crop"] or 1) * settings["image_size"]
    # Images under a window's size hold less to learn, so they get fewer samples and not more.
    samples = preset.samples * min(1, preset.windows[0] / window, data.image_side / preset.windows[0]) ** 2
    epochs = int(np.clip(round(samples / images), *preset.epochs))
    values = {"batch_size": batch_size, "epochs": epochs}
    return Choice(values, f"an epoch draws {images} samples, and size={settings['size']} affords about {samples:.0f}")


def learning_rate(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    """Adam's and Muon's rates go with the root of the batch size. SGD's is the usual 0.02 for 16 images."""
    batch_size = settings["batch_size"]
    uses_sgd = is_sgd(settings.get("optim._target_") or settings["optim.name"])
    recipe = preset.whole.recipe if preset.whole else None
    if recipe and uses_sgd == is_sgd(recipe.settings["optim.name"]):  # never above the publisher's
        lr = recipe.lr * math.sqrt(min(1, batch_size / recipe.batch_size))
    elif uses_sgd:
        lr = 0.02 * batch_size / 16
    else:
        lr = preset.lr * math.sqrt(batch_size / preset.batch_size)
    return Choice(preset.optimiser | {"optim.lr": float(f"{lr:.2g}")}, f"for steps of {batch_size} images")


def validation(settings: Settings, data: Statistics, preset: Preset) -> Choice:
    views = max(1, data.image_side / (settings["tiles.size"] or math.inf)) ** 2
    epoch = _TRAINING_COST * len(data.train) * views * (settings["augment.crop"] or 1) ** 2
    # Overlapping tiles, and masks for many detections, about double a validation's cost.
    affordable = _VALIDATION_SHARE * settings["epochs"] * epoch / (2 * data.validation_images * views)
    every = math.ceil(settings["epochs"] / np.clip(int(affordable), 1, preset.validations))
    return Choice({"val.every_epochs": every}, f"so that {data.validation_images} images take little of the time")


RULES = (
    network, masks, tiles, image_size, windows, flips, pasting, anchors, regions, queries, fine_tuning, freezing,
    balance, schedule, learning_rate, validation,
)  # fmt: skip


def is_sgd(optimiser: str) -> bool:
    return "sgd" in optimiser.lower()


def _in_view(settings: Settings, data: Statistics) -> tuple[int, float, float]:
    """The side of what is scaled to `image_size`, a tile or the image, and the objects' small and large share of it."""
    side = settings["tiles.size"] or data.image_side
    return side, data.small_side * data.image_side / side, data.large_side * data.image_side / side


def _crowd_in_window(settings: Settings, data: Statistics) -> float:
    """The objects in a training window of a crowded image."""
    in_view = data.crowd * min(1, _in_view(settings, data)[0] / data.image_side) ** 2
    return in_view * (settings["augment.crop"] or 1) ** 2


def padded_side(side: float) -> int:
    return PAD_MULTIPLE * max(1, round(side / PAD_MULTIPLE))
