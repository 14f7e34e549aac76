"""A user's own map-style dataset. It is read through once for the index, and again whenever pixels are needed."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pycocotools import mask as coco_mask
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from detfit.config.fields import Target
from detfit.config.targets import instantiate, trying
from detfit.datasets.formats.raw import RawCategory, RawImage, RawObject, RawOwnSplit, RawRle, class_name
from detfit.datasets.index import Split, UserId
from detfit.errors import UserError
from detfit.images.fingerprints import appearance_of, digest_of
from detfit.loading.torchvision_targets import EXPECTED, are_fractions, from_pair, seeded
from detfit.messages import logger, progress_bar
from detfit.structures.batches import Instances

_ITEM_NAME = re.compile(r"(train|val|test)\[(\d+)\]")
_READ_AGAIN = 4  # items, to see whether they repeat
_UNREPEATABLE = "gives another sample when the same index is read again: it keeps state, or has its own generator"
_REMEDY = "Draw from the global generators of torch, NumPy or Python, which detfit seeds"


@dataclass(frozen=True)
class Item:
    image: Tensor
    objects: Instances  # with the dataset's own labels
    crowd: np.ndarray
    id: UserId | None

    def fingerprint(self) -> bytes:
        picture = F.to_pil_image(self.image)
        return digest_of(picture.tobytes()) + appearance_of(picture)

    def equals(self, other: "Item") -> bool:
        pairs = zip(vars(self.objects).values(), vars(other.objects).values(), strict=True)
        return torch.equal(self.image, other.image) and all(a is b or torch.equal(a, b) for a, b in pairs)


class OwnDataset:
    def __init__(self, target: Target, split: str) -> None:
        self.name = f"data.{split}.dataset ({target.target})"
        with trying(self.name, "Check its arguments."), seeded(0):
            self.items = instantiate(target)
        if isinstance(self.items, torch.utils.data.IterableDataset) or not all(
            hasattr(self.items, method) for method in ("__len__", "__getitem__")
        ):
            raise UserError(
                f"{self.name} is not a map-style dataset. Give it __len__ and __getitem__, so that any rank can fetch "
                "any sample. For a DataLoader, give its dataset."
            )

    def item(self, index: int, draw: int = 0) -> Item:
        """Seeded by the index and `draw`, which changes with the step in training and is 0 everywhere else."""
        part = f"Item {index} of {self.name}"
        seed = int(np.random.SeedSequence([index, draw]).generate_state(1)[0]) if draw else index
        with trying(part, EXPECTED), seeded(seed):
            given = self.items[index]
        image, objects = from_pair(given, part)
        crowd = np.broadcast_to(np.asarray(given[1].get("iscrowd", False), bool), len(objects))
        known = np.ravel(given[1].get("image_id", [])).tolist()
        return Item(image, objects, crowd, known[0] if known and isinstance(known[0], int | str) else None)


@dataclass
class OpenDatasets:
    """Each process makes its own, because a connection or an open file does not survive a fork."""

    _open: dict[tuple[int, str, str], OwnDataset] = field(default_factory=dict)

    def item(self, split: Split, position: int, draw: int = 0) -> Item | None:
        """None for an image that is a file."""
        source = split.source(position)
        found = _ITEM_NAME.fullmatch(split.images.files.string(position)) if source.datasets else None
        if not found:
            return None
        if (key := (os.getpid(), source.name, found[1])) not in self._open:
            self._open[key] = OwnDataset(source.datasets[found[1]], found[1])
        return self._open[key].item(int(found[2]), draw)


def read_own_dataset(target: Target, split: str) -> RawOwnSplit:
    dataset = OwnDataset(target, split)
    if not (count := len(dataset.items)):
        raise UserError(f"{dataset.name} is empty. Check its arguments.")
    raw_split, first, largest = RawOwnSplit(Path(dataset.name)), [], torch.zeros(0)
    with progress_bar(f"indexing {split}", count, "image") as bar:
        for index in range(count):
            item = dataset.item(index)
            if index < _READ_AGAIN:
                first.append(item)
            name = f"{split}[{index}]"
            raw_split.images.append(RawImage(index if item.id is None else item.id, name, *item.image.shape[1:]))
            raw_split.fingerprints[name] = item.fingerprint()
            raw_split.objects += _objects(item, index)
            largest = torch.cat([largest, item.objects.boxes.flatten()]).sort().values[-1:]
            bar.update()
    if are_fractions(largest):
        raise UserError(f"{dataset.name} gives boxes in fractions of the image. {EXPECTED}")
    if not all(item.equals(dataset.item(index)) for index, item in enumerate(first)):
        _report_unrepeatable(dataset.name, split)
        raw_split.holdout_refusal = (
            f"{dataset.name} {_UNREPEATABLE}. Items that are held out from it would be scored against another truth. "
            f"Give a data.val.dataset that repeats itself. {_REMEDY}."
        )
    if len({image.id for image in raw_split.images}) < count:
        raw_split.images = [image._replace(id=index) for index, image in enumerate(raw_split.images)]
    raw_split.categories = _categories(dataset, {found.category for found in raw_split.objects})
    positions = {category.id: position for position, category in enumerate(raw_split.categories)}
    for found in raw_split.objects:
        found.category = positions[found.category]
    return raw_split


def _objects(item: Item, index: int) -> list[RawObject]:
    """Each `category` is still the dataset's own label."""
    objects, found = item.objects, []
    for row, ((x1, y1, x2, y2), label) in enumerate(zip(objects.boxes.tolist(), objects.labels.tolist(), strict=True)):
        rle = None
        if objects.masks is not None and objects.masks[row].any():
            encoded = coco_mask.encode(np.asfortranarray(objects.masks[row].numpy()))
            rle = RawRle(encoded["counts"].decode(), encoded["size"])
        box = (x1, y1, x2 - x1, y2 - y1)
        found.append(RawObject(f"item {index}", index, label, box, rle=rle, crowd=bool(item.crowd[row])))
    return found


def _categories(dataset: OwnDataset, used: set[int]) -> list[RawCategory]:
    items: Any = dataset.items
    while not hasattr(items, "classes") and hasattr(items, "dataset"):  # a Subset, as from random_split
        items = items.dataset
    classes = getattr(items, "classes", {label: label for label in used})
    names = dict(classes) if isinstance(classes, Mapping) else dict(enumerate(classes))
    if unnamed := sorted(used - names.keys()):
        raise UserError(
            f"{dataset.name} has the label {unnamed[0]}, but no classes[{unnamed[0]}]. If labels start at 1, put "
            '"background" first in its classes.'
        )
    is_class = {label: label in used or str(name).strip("_").lower() != "background" for label, name in names.items()}
    return [RawCategory(label, class_name(names[label])) for label in sorted(names) if is_class[label]]


def _report_unrepeatable(name: str, split: str) -> None:
    if split != "train":
        raise UserError(f"{name} {_UNREPEATABLE}. Predictions would be scored against another truth. {_REMEDY}.")
    logger.warning(
        f"{name} {_UNREPEATABLE}. Each sample keeps its own truth, but the result depends on the ranks and workers, "
        f"and a resume is not as if never stopped. {_REMEDY}."
    )
