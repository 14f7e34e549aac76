"""The transforms that follow the crop. Each is a function `(image, target) -> (image, target)`, as in `convention`."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

from detfit.config.fields import Target
from detfit.config.schema import Augment
from detfit.config.targets import instantiate_callable
from detfit.loading.augment import fit_boxes_to_masks
from detfit.loading.torchvision_targets import Pair, as_pair, from_pair, seeded
from detfit.structures.batches import ImageTruth, Instances, Sample
from detfit.structures.geometry import Size

Transform = Callable[[Tensor, dict[str, Any]], Pair]


def build_transforms(config: Augment, flipped_labels: np.ndarray) -> dict[str, Transform]:
    """In the order in which they run, by the name that messages use."""
    built_in: dict[str, Callable[[], Transform]] = {
        "vflip": lambda: VerticalFlip(config.vflip, torch.from_numpy(flipped_labels)),
        "quarter_turns": lambda: quarter_turns,
        "rotation": lambda: v2.RandomRotation(config.rotation, InterpolationMode.BILINEAR),
        "blur": lambda: v2.RandomApply([v2.GaussianBlur(7, (0.3, 2.0))], config.blur),
    }
    return {f"augment.{key}": make() for key, make in built_in.items() if getattr(config, key)} | own_transforms(config)


def own_transforms(config: Augment) -> dict[str, Transform]:
    return {f"augment.transforms.{n} ({own.target})": _own(own) for n, own in enumerate(config.transforms)}


def transformed(sample: Sample, transforms: dict[str, Transform], seed: int, limit: Size) -> Sample:
    """The result fits into `limit`, and has no object of which nothing is left."""
    assert isinstance(sample.target, ImageTruth)
    image, objects = sample.image, sample.target.instances()
    for number, (name, transform) in enumerate(transforms.items()):
        with seeded((seed + number) % 2**32):
            image, objects = _tidied(*from_pair(transform(*_copy(image, objects)), name), before=objects)
    if (factor := min(most / side for most, side in zip(limit, image.shape[1:], strict=True))) < 1:
        smaller = v2.Resize([max(1, math.floor(side * factor)) for side in image.shape[1:]])
        image, objects = from_pair(smaller(*as_pair(image, objects)), "resizing")
    return replace(sample, image=image, target=ImageTruth.of(objects, (image.shape[1], image.shape[2])))


def mosaic(parts: Sequence[tuple[Sample, int, int]], size: Size) -> Sample:
    """One picture of `size` from samples, each with the top and the left of its place. It stands for the first."""
    image, placed = torch.zeros((3, *size), dtype=torch.uint8), []
    for sample, top, left in parts:
        assert isinstance(sample.target, ImageTruth)
        height, width = sample.target.size
        image[:, top : top + height, left : left + width] = sample.image
        own, margins = sample.target.instances(), (left, size[1] - left - width, top, size[0] - top - height)
        masks = None if own.masks is None else torch.nn.functional.pad(own.masks, margins)
        placed.append((own.boxes + torch.tensor([left, top] * 2), own.labels, masks))
    joined = [None if tensors[0] is None else torch.cat(tensors) for tensors in zip(*placed, strict=True)]
    target = ImageTruth.of(Instances(*joined), size)  # type: ignore[arg-type]
    unlabelled = frozenset().union(*(sample.unlabelled for sample, _, _ in parts))
    return replace(parts[0][0], image=image, target=target, unlabelled=unlabelled)


@dataclass(frozen=True)
class VerticalFlip:
    probability: float
    flipped_labels: Tensor  # any mirror turns a left hand into a right one

    def __call__(self, image: Tensor, target: dict[str, Any]) -> Pair:
        if torch.rand(()) >= self.probability:
            return image, target
        return v2.RandomVerticalFlip(1)(image, target | {"labels": self.flipped_labels[target["labels"]]})


def quarter_turns(image: Tensor, target: dict[str, Any]) -> Pair:
    for _ in range(int(torch.randint(4, ()))):
        (x1, y1, x2, y2), width = target["boxes"].as_subclass(Tensor).unbind(dim=1), image.shape[2]
        masks = {"masks": target["masks"].rot90(1, (1, 2))} if "masks" in target else {}
        target = target | masks | {"boxes": torch.stack([y1, width - x2, y2, width - x1], dim=1)}
        image = image.rot90(1, (1, 2))
    return image, target


class Albumentations:
    """A pipeline or one transform of that library, which has its own arguments and its own generators."""

    def __init__(self, given: Any) -> None:
        import albumentations
        import cv2

        cv2.setNumThreads(0)  # its threads do not survive the fork of a loader worker
        is_pipeline = isinstance(given, albumentations.Compose)
        own = given.processors["bboxes"].params if is_pipeline and "bboxes" in given.processors else None
        filters = {
            name: getattr(own, name) for name in ("min_area", "min_visibility", "min_width", "min_height") if own
        }
        boxes = albumentations.BboxParams("pascal_voc", ["rows"], clip=True, **filters)
        steps, probability = (given.transforms, given.p) if is_pipeline else ([given], 1.0)
        self._pipeline = albumentations.Compose(steps, boxes, p=probability)
        for processor in self._pipeline.processors.values():  # it warns of every pipeline that leaves boxes alone
            processor.ensure_transforms_valid = lambda _: None

    def __call__(self, image: Tensor, target: dict[str, Any]) -> Pair:
        seed, count = random.getrandbits(32), len(target["labels"])
        self._pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        masks = {"masks": target["masks"].numpy()} if "masks" in target and count else {}
        pixels = np.ascontiguousarray(image.permute(1, 2, 0).numpy())
        result = self._pipeline(image=pixels, bboxes=target["boxes"].numpy(), rows=list(range(count)), **masks)
        rows = np.asarray(result["rows"], np.int64)
        moved = {"boxes": result["bboxes"], "labels": target["labels"][rows]}
        if "masks" in target:
            moved["masks"] = np.asarray(result["masks"])[rows] if count else []
        return result["image"], moved


def _own(config: Target) -> Transform:
    built = instantiate_callable(config)
    is_albumentations = any(kind.__module__.startswith("albumentations.") for kind in type(built).__mro__)
    return Albumentations(built) if is_albumentations else built


def _copy(image: Tensor, objects: Instances) -> Pair:
    """A transform may work in place."""
    masks = None if objects.masks is None else objects.masks.clone()
    return as_pair(image.clone(), Instances(objects.boxes.clone(), objects.labels.clone(), masks))


def _tidied(image: Tensor, objects: Instances, before: Instances) -> tuple[Tensor, Instances]:
    """Clip the boxes, fit them to masks that have changed, and drop the objects that are gone."""
    size = image.shape[1], image.shape[2]
    boxes = F.clamp_bounding_boxes(objects.boxes, "XYXY", size, "hard")
    objects = replace(objects, boxes=boxes)[(boxes[:, 2:] > boxes[:, :2]).all(dim=1)]
    if objects.masks is None or before.masks is None or torch.equal(objects.masks, before.masks):
        return image, objects
    # An empty mask may also belong to an object that has only a box, which has to stay.
    all_had_masks = before.masks.flatten(1).any(dim=1).all()
    changed = (objects.masks.flatten(1).any(dim=1) | all_had_masks).bool().numpy()
    return image, fit_boxes_to_masks(ImageTruth.of(objects, size), changed).instances()
