"""A COCO results file, matched with the images and classes that it is scored against.

`predict` numbers the images itself, and writes their names to `images.json`. Results that lie beside such a file are
matched by those names, and any others by their ids.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from detfit.datasets.coco_json import read_results
from detfit.datasets.dataset import Dataset
from detfit.datasets.formats.coco import WrittenId
from detfit.datasets.formats.documents import convert, read_json
from detfit.datasets.formats.names import folded, path_parts, shared_folders, stem_of
from detfit.datasets.formats.raw import same_id
from detfit.datasets.index import Split, UserId
from detfit.datasets.locate import UNKNOWN_SIZE
from detfit.datasets.numbering import matching_classes
from detfit.datasets.problems import Problems
from detfit.errors import UserError
from detfit.messages import listing, logger
from detfit.runs.mirror import local_copy
from detfit.structures.rows import Row

_IMAGE_LIST = "images.json"


class _Image(msgspec.Struct):
    id: WrittenId
    file_name: str
    width: float
    height: float


class _Category(msgspec.Struct):
    id: WrittenId
    name: str


class _ImageList(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]


class Results(NamedTuple):
    rows: list[Row]
    classes: list[str]  # those of the dataset that the results' model knows, as far as the files tell


def open_results(
    location: str, dataset: Dataset, name: str, scored: np.ndarray, classes: Sequence[str], only_chosen_classes: bool
) -> Results:
    """The rows for the `scored` images of a split and for `classes`, with positions and labels among those.

    With `only_chosen_classes` the user has narrowed the dataset's classes, so results may have others.
    """
    split, listed = dataset.splits[name], _image_list(location)
    kept = split.keep_images(scored)
    if listed is None:
        positions: dict[UserId, int | None] = {same_id(split.image_id(row)): None for row in range(len(split))}
        positions |= {same_id(kept.image_id(position)): position for position in range(len(kept))}
        ids = zip(split.sources[0].category_ids, dataset.classes, strict=True)
        labels = {same_id(own): classes.index(known) if known in classes else None for own, known in ids}
    else:
        logger.info(f"The results in {location} are matched by file name and class name, through {_IMAGE_LIST}.")
        positions = _positions_by_name(listed.images, kept, location)
        pairs = matching_classes([category.name for category in listed.categories], classes)
        labels = {same_id(category.id): pairs.get(number) for number, category in enumerate(listed.categories)}
        if not pairs:
            raise UserError(
                f"The {_IMAGE_LIST} beside {location} has the classes {listing(c.name for c in listed.categories)}, "
                f"and the annotations have {listing(classes)}. Classes are matched by name; give the matching files."
            )
    rows = read_results(local_copy(location), kept, positions, labels, only_chosen_classes)
    return Results(rows, [known for label, known in enumerate(classes) if label in labels.values()])


def _image_list(location: str) -> _ImageList | None:
    folder, separator, _ = location.rpartition("/")
    try:
        path = local_copy(folder + separator + _IMAGE_LIST)
    except UserError:  # a URL at which there is nothing
        return None
    content = read_json(path, object, Problems()) if path.is_file() else None
    is_ours = isinstance(content, dict) and content.keys() == {"images", "categories"}
    return convert(content, _ImageList, path) if is_ours else None


def _positions_by_name(images: list[_Image], split: Split, location: str) -> dict[UserId, int | None]:
    """By each predicted image's id, its position in the split, or None if it is not scored."""
    by_stem = defaultdict(list)
    for image in images:
        by_stem[stem_of(_base_name(image.file_name))].append(image)
    files = split.images.files.strings()
    matches = [_best_matches(file, by_stem[stem_of(_base_name(file))]) for file in files]
    if missing := [file for file, found in zip(files, matches, strict=True) if not found]:
        raise UserError(
            f"{len(missing)} of the {len(files)} annotated images are not in the {_IMAGE_LIST} beside {location}, so "
            f"their objects would count as missed: {listing(missing, 3)}. Run predict on all of them. If the results "
            f"have the annotations' own ids, move {_IMAGE_LIST} away."
        )
    uses = Counter(image.id for found in matches for image in found)
    positions: dict[UserId, int | None] = {same_id(image.id): None for image in images}
    for position, (file, (image, *others)) in enumerate(zip(files, matches, strict=True)):
        if others or uses[image.id] > 1:
            raise UserError(
                f"The name of {file} does not single out one image in the {_IMAGE_LIST} beside {location}. Run predict "
                "on a folder that gives the paths that the annotations have."
            )
        height, width = split.size(position)
        if (height, width) not in (UNKNOWN_SIZE, (image.height, image.width)):
            raise UserError(
                f"{file} is annotated at {width}x{height}, and was predicted at {image.width:.0f}x{image.height:.0f}. "
                "Run predict on the annotated images, or score the model with checkpoint=CKPT data.root=DIR."
            )
        positions[same_id(image.id)] = position
    return positions


def _best_matches(file: str, candidates: list[_Image]) -> list[_Image]:
    """Of the images with the file's stem, those that share the most folders with it, and then its extension."""
    ranks = [
        (shared_folders(file, image.file_name), _base_name(file) == _base_name(image.file_name)) for image in candidates
    ]
    best = max(ranks, default=None)
    return [image for image, rank in zip(candidates, ranks, strict=True) if rank == best]


def _base_name(file: str) -> str:
    return folded("".join(path_parts(file)[-1:]))
