"""The checks that need every image to be read, which `check` does and `train` does not wait for."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image
from torchvision.transforms.v2 import functional as F

from detfit.config.schema import Config
from detfit.datasets.dataset import Dataset
from detfit.datasets.splits.leaks import find_leaked_images
from detfit.images.decoding import UnreadableImageError
from detfit.loading.batches import TrainingBatches
from detfit.loading.flip_pairs import flipped_labels
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.loading.transforms import build_transforms
from detfit.report.drawing import Draw, Shape, contact_sheet
from detfit.structures.batches import Instances
from detfit.structures.geometry import Resize, Size

_SHEET_IMAGES = 16
_SHEET_SIDE = 400


def decode_everything(dataset: Dataset, threads: int, on_image: Callable[[], object]) -> Dataset:
    """The dataset without its unreadable images. Those, and images that leak between splits, join its problems."""
    splits = {}
    with ThreadPoolExecutor(threads) as pool:  # Pillow decodes without the GIL
        for name, split in dataset.splits.items():
            readable = np.ones(len(split), bool)
            read = partial(_read, SampleReader(split, dataset.apply_exif))
            # A user's dataset need not be safe in threads.
            mapped = map if any(source.datasets for source in split.sources) else pool.map
            for position, result in enumerate(mapped(read, range(len(split)))):
                on_image()
                if isinstance(result, str):
                    dataset.problems.add("unreadable_image", f"{split.name(position)} ({result})")
                    readable[position] = False
                elif result != split.size(position):
                    dataset.problems.add("rescaled_image", split.name(position))
            splits[name] = split.keep_images(readable)
    if "train" in splits:
        leaked = find_leaked_images(splits)
        dataset.problems.add_many("leaked_image", len(leaked), leaked.values())
    return replace(dataset, splits=splits)


def augmented_sheet(dataset: Dataset, config: Config, draw: Draw) -> Image.Image:
    """Training samples as the model would get them, with their labels drawn on."""
    split, augment = next(iter(dataset.splits.values())), config.augment
    masks, tile = bool(split.objects.has_mask.any()), config.tiles.size
    flipped = flipped_labels(dataset.classes, augment)
    reader = SampleReader(split, dataset.apply_exif, masks, flipped, bool(tile))
    augment = augment if masks else augment.model_copy(update={"copy_paste": 0.0})
    plan, sharding = StepPlan(split, config.seed, _SHEET_IMAGES, Timeline(1, 1)), Sharding(1, 1, whole_passes=False)
    # A user's transform may count in pixels, so it gets the size that it would in training.
    side = config.image_size if augment.transforms and config.image_size else round(_SHEET_SIDE / (augment.crop or 1))
    resize = Resize("longest", side, tile=tile)
    pictures, transforms = [], build_transforms(augment, flipped)
    for batch in TrainingBatches(reader, plan, sharding, 0, resize, augment, config.seed, 0, transforms)[0].batches:
        height, width = batch.sizes[0]
        image = F.to_pil_image(batch.images[0, :, :height, :width])
        pictures.append(draw(image, _shapes(batch.targets[0]), dataset.classes))
    return contact_sheet(pictures)


def _read(reader: SampleReader, position: int) -> Size | str:
    """The image's size, or why it cannot be read."""
    try:
        image = reader.image(position)
    except UnreadableImageError as error:
        return str(error)
    return image.height, image.width


def _shapes(target: Instances) -> list[Shape]:
    masks = [None] * len(target) if target.masks is None else list(target.masks.numpy())
    objects = zip(target.boxes.tolist(), target.labels.tolist(), masks, strict=True)
    return [Shape(box, label, None, mask) for box, label, mask in objects]
