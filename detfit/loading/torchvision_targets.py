"""torchvision's detection convention, in which users' datasets and transforms get and give an image and its objects.

The image is (3, H, W) uint8. The target is a dict of `boxes` (N, 4) as x1 y1 x2 y2 in pixels, `labels` (N,) and,
optionally, `masks` (N, H, W).
"""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from detfit.errors import UserError
from detfit.images.decoding import to_rgb
from detfit.structures.batches import Instances

Pair = tuple[Tensor, dict[str, Any]]

EXPECTED = (
    "Expected is (image, target): a PIL image or a (3, H, W) uint8 tensor, and a dict of boxes (N, 4) as x1 y1 x2 y2 "
    "in pixels, labels (N,) and, for segmentation, masks (N, H, W)."
)


def as_pair(image: Tensor, objects: Instances) -> Pair:
    """In the types by which torchvision's v2 transforms know what to move."""
    boxes = tv_tensors.BoundingBoxes(objects.boxes, format="XYXY", canvas_size=image.shape[1:])
    masks = {} if objects.masks is None else {"masks": tv_tensors.Mask(objects.masks)}
    return tv_tensors.Image(image), {"boxes": boxes, "labels": objects.labels, **masks}


def from_pair(given: Any, part: str) -> tuple[Tensor, Instances]:
    """Raises `UserError`, which names `part`, for what is not in the convention."""

    def refusal(what: str) -> UserError:
        return UserError(f"{part} gave {what}. {EXPECTED}")

    if not isinstance(given, tuple | list) or len(given) != 2:
        raise refusal(f"a {type(given).__name__}")
    if not isinstance(target := given[1], Mapping):
        raise refusal(f"a {type(target).__name__} as the target")
    if ("boxes" in target) != ("labels" in target) or (target.keys() - {"image_id"} and "boxes" not in target):
        raise refusal(f"a target with the keys {list(target)}")
    try:
        image = _image(given[0])
        return image, _objects(target, image.shape[1], image.shape[2])
    except ValueError as error:
        raise refusal(str(error)) from None


def are_fractions(boxes: Tensor) -> bool:
    return bool(len(boxes) and boxes.max() <= 1 and boxes.max() > 0)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The global generators of torch, NumPy and Python start from `seed`, and are afterwards as they were."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


def _image(value: Any) -> Tensor:
    if isinstance(value, Image.Image):
        return F.pil_to_tensor(to_rgb(value))
    if isinstance(value, np.ndarray) and value.ndim in (2, 3):
        value = torch.from_numpy(np.atleast_3d(value).copy())
        value = value.permute(2, 0, 1) if value.shape[2] in (1, 3) else value
    if not isinstance(value, Tensor):
        raise ValueError(f"a {type(value).__name__} as the image")
    image = value.as_subclass(Tensor)
    if image.ndim != 3 or len(image) not in (1, 3):
        raise ValueError(f"an image of shape {tuple(image.shape)}")
    if image.is_floating_point():
        least, most = map(float, image.aminmax())
        if not -0.01 <= least <= most <= 1.01:
            raise ValueError(
                f"a float image with values from {least:.3g} to {most:.3g}, not from 0 to 1. Leave out any Normalize, "
                "because the model does that"
            )
        image = (255 * image).round().clamp(0, 255).to(torch.uint8)
    if image.dtype != torch.uint8:
        raise ValueError(f"an image of {image.dtype}")
    return image.expand(3, -1, -1)


def _objects(target: Mapping[str, Any], height: int, width: int) -> Instances:
    boxes = target.get("boxes", ())
    if isinstance(boxes, tv_tensors.BoundingBoxes):
        boxes = F.convert_bounding_box_format(boxes, new_format=tv_tensors.BoundingBoxFormat.XYXY)
    boxes, labels = _tensor(boxes, "boxes").float(), _tensor(target.get("labels", ()), "labels")
    boxes = boxes if boxes.numel() else boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4 or labels.shape != (len(boxes),):
        raise ValueError(f"boxes of shape {tuple(boxes.shape)} with labels of shape {tuple(labels.shape)}")
    if (wrong := ~boxes.isfinite().all(dim=1) | (boxes[:, 2:] < boxes[:, :2]).any(dim=1)).any():
        box = [round(value, 2) for value in boxes[wrong][0].tolist()]
        raise ValueError(f"the box {box}, which ends before it begins. Is it x, y, width, height, and not corners")
    if (labels != labels.long()).any() or (labels < 0).any():
        raise ValueError(f"the labels {labels.tolist()[:8]}, which are not whole numbers from 0 up")
    if target.get("masks") is None:
        return Instances(boxes, labels.long())
    masks = _tensor(target["masks"], "masks")
    masks = masks if masks.numel() or len(boxes) else masks.new_zeros(0, height, width)
    if masks.shape != (len(boxes), height, width):
        raise ValueError(f"masks of shape {tuple(masks.shape)} for {len(boxes)} boxes on {height} x {width} pixels")
    return Instances(boxes, labels.long(), (masks > 0.5 * masks.is_floating_point()).to(torch.uint8))


def _tensor(value: Any, name: str) -> Tensor:
    try:
        return value.as_subclass(Tensor) if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    except (TypeError, ValueError):
        raise ValueError(f"{name} that are no array of numbers") from None
