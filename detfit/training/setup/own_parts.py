"""Trying a user's parts on one sample, so that a mistake shows before any rank starts."""

from functools import partial

import numpy as np
import torch
from torchvision.ops import box_area, masks_to_boxes

from detfit.config.schema import Config
from detfit.config.targets import trying
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError
from detfit.loading.augment import TransformParams
from detfit.loading.samples import SampleReader
from detfit.loading.torchvision_targets import EXPECTED, are_fractions, as_pair, from_pair, seeded
from detfit.loading.transforms import Transform, own_transforms
from detfit.messages import logger
from detfit.structures.batches import ImageTruth, Instances, Sample
from detfit.structures.geometry import Resize
from detfit.tasks.own_metrics import own_metrics
from detfit.tasks.task import task_of

_SEEDS = 12  # so that a transform with a probability of a quarter is all but sure to act once


def try_transforms(config: Config, dataset: Dataset, resize: Resize) -> None:
    if not (transforms := own_transforms(config.augment)):
        return
    sample = _sample_with_objects(config, dataset, resize)
    for name, transform in transforms.items():
        with trying(name, f"It is called as transform(image, target). {EXPECTED}"):
            results = [_outcome(name, transform, sample, seed, len(dataset.classes)) for seed in range(_SEEDS)]
            again = [_outcome(name, transform, sample, seed, len(dataset.classes)) for seed in range(_SEEDS)[::-1]]
        if results != again[::-1]:
            logger.warning(
                f"{name} gives another result for the same seed: it keeps state between samples, or has a generator "
                "of its own. The result then depends on the ranks and workers, and a resume is not as if never "
                "stopped. Draw from the global generators of torch, NumPy or Python, which detfit seeds."
            )


def try_metrics(config: Config, dataset: Dataset) -> None:
    """On one image, with its truth as the predictions."""
    if not any(config.val.metrics.values()):
        return
    split, masks = dataset.splits["val"], config.model.masks
    split = split.keep_images(np.arange(len(split)) == _with_objects(split, masks)[0])
    rows = [row | {"score": 1.0} for row in truth_rows(split, masks)]
    own_metrics(config.val.metrics, dataset.classes, partial(task_of(config).metric_inputs, split, rows, [0]))


def _with_objects(split: Split, masks: bool) -> list[int]:
    objects = split.objects
    return np.unique(objects.images[~objects.crowd & (objects.has_mask | (not masks))]).tolist()


def _sample_with_objects(config: Config, dataset: Dataset, resize: Resize) -> Sample:
    """A window as training draws it, at the least scale, since a transform may need a certain size."""
    split, random = dataset.splits["train"], np.random.default_rng(0)
    reader = SampleReader(split, dataset.apply_exif, config.model.masks, tiled=bool(resize.tile))
    augment = config.augment.model_copy(update={"crop_at_object": 1.0})
    for position in _with_objects(split, config.model.masks):
        boxes = split.objects.boxes[split.object_rows(position)]
        window = TransformParams.draw(split.size(position), boxes, resize, augment.scale[0], augment, random)
        try:
            return reader.sample(position, window)
        except UnreadableImageError:  # training reports it
            continue
    raise UserError("No training image with objects can be read. Run `python -m detfit check` to see why.")


def _outcome(name: str, transform: Transform, sample: Sample, seed: int, classes: int) -> list[bytes]:
    assert isinstance(sample.target, ImageTruth)
    before = sample.target.instances()
    with seeded(seed):
        image, after = from_pair(transform(*as_pair(sample.image.clone(), sample.target.instances())), name)
    faults = {
        "no masks": before.masks is not None and after.masks is None,
        "boxes in fractions of the image": are_fractions(after.boxes) and not are_fractions(before.boxes),
        f"labels beyond the last class, {classes - 1}": bool((after.labels >= classes).any()),
        "boxes that no longer lie on their masks": _share_on_masks(after) < 0.5 * _share_on_masks(before),
    }
    if found := [fault for fault, is_there in faults.items() if is_there]:
        raise UserError(f"{name} gave {found[0]}. {EXPECTED}")
    return [tensor.numpy().tobytes() for tensor in (image, *vars(after).values()) if tensor is not None]


def _share_on_masks(objects: Instances) -> float:
    """How much of a mask's bounds lies within its box, on average. One where there is nothing to compare."""
    if objects.masks is None:
        return 1.0
    # A box without area is how torchvision's crops mark an object to drop.
    if not len(objects := objects[objects.masks.flatten(1).any(dim=1).bool() & (box_area(objects.boxes) > 0)]):
        return 1.0
    bounds = masks_to_boxes(objects.masks) + torch.tensor([0, 0, 1, 1])
    sides = torch.minimum(bounds[:, 2:], objects.boxes[:, 2:]) - torch.maximum(bounds[:, :2], objects.boxes[:, :2])
    return float((sides.clamp(min=0).prod(dim=1) / box_area(bounds)).mean())
