"""`detfit convert`: the dataset as it was read and repaired, written as COCO, YOLO or LabelMe."""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from detfit.config.data import Data, MaskFormat
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.index import Split
from detfit.datasets.intake import announce, load_dataset
from detfit.datasets.scaling_choice import settle_scaling
from detfit.datasets.writers.dataset import write_dataset
from detfit.datasets.writers.records import Categories, LabelledImage
from detfit.messages import logger, progress_bar
from detfit.runs.outputs import empty_folder, require_empty, staged


def run(data: Data, auto_keys: Collection[str], to: str, output: Path, mask_format: MaskFormat) -> None:
    require_empty(output)
    dataset = load_dataset(data, with_validation=False, mask_format=mask_format)
    dataset = settle_scaling(dataset, auto_keys)  # for the images that have to be saved anew
    announce(dataset)
    splits = {name: _labelled_images(split, name) for name, split in dataset.splits.items()}
    with empty_folder(output), staged(output) as folder:
        categories = Categories(list(dataset.classes), dataset.category_ids)
        write_dataset(folder, to, splits, categories, dataset.apply_exif, dataset.scaling)
    logger.info(f"Wrote {output}.")


def _labelled_images(split: Split, name: str) -> Iterator[LabelledImage]:
    """Images keep their ids if those are distinct numbers, and are otherwise counted from 1."""
    own_ids = [split.image_id(position) for position in range(len(split))]
    ids = [own for own in dict.fromkeys(own_ids) if isinstance(own, int)]
    starts = np.searchsorted(split.objects.images, range(len(split) + 1))
    with progress_bar(name, len(split), "image") as bar:
        for position, image_id in enumerate(ids if len(ids) == len(split) else range(1, len(split) + 1)):
            rows = truth_rows(split, masks=True, part=slice(*starts[position : position + 2]))
            file = split.images.files.string(position)
            yield LabelledImage(image_id, file, split.path(position), split.size(position), rows)
            bar.update()
