"""Finding the raw images on disk, and their sizes where the annotations have none."""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from detfit.datasets.formats.names import folder_of, mentions_test, split_named_in, stem_of
from detfit.datasets.formats.raw import RawImage, RawSplit, id_order
from detfit.datasets.formats.search import ImageSearch
from detfit.datasets.formats.tree import Tree
from detfit.datasets.index import Images, Ragged
from detfit.datasets.problems import Problems
from detfit.datasets.threads import read_all
from detfit.errors import UserError
from detfit.images.decoding import MAX_PIXELS, UnreadableImageError, read_size
from detfit.structures.geometry import Size

_KINDS = {"relocated": "relocated_image", "garbled": "garbled_name", "shared": "shared_image"}  # by how it was found
UNKNOWN_SIZE = (13_000, 13_000)  # for scoring boxes without images: as large as an image may be, so none is clipped


def find_images(
    raw_split: RawSplit, split: str, annotated: Collection[str], tree: Tree, problems: Problems
) -> list[str | None]:
    """The full path of each of the raw images, searched for in `tree`. `annotated` names the dataset's splits."""
    sought = [image for image in raw_split.images if image.path is None]
    search = ImageSearch(tree, split, tree.place_of(raw_split.origin), annotated, raw_split.mask_folders)
    found = iter(search.find([image.file for image in sought], [image.subfolder for image in sought]))
    paths: list[str | None] = []
    for image in raw_split.images:
        if image.path is not None:
            paths.append(str(image.path))
            continue
        file, how = next(found)
        if how in _KINDS and not problems.repairs(_KINDS[how]):
            file, how = None, "not found"
        paths.append(file and f"{tree.root}/{file}")
        if file is None:
            problems.add("missing_image", f"{image.file or f'image {image.id!r}'} ({how})")
        elif how in ("relocated", "garbled"):  # a shared one is counted when its records are merged
            problems.add(_KINDS[how], f"{image.file} -> {file}")
    return paths


def name_untrainable_images(files: Mapping[str, Sequence[str]], problems: Problems) -> None:
    """Training images that another split has too, or that lie in a folder named for one. `files` has each split's."""
    others = {file for split, own in files.items() if split != "train" for file in own}
    twice = [file for file in files["train"] if file in others]
    problems.add_many("in_two_splits", len(twice), twice)
    folders = set(map(folder_of, files["train"]))
    places = {folder: split_named_in(folder) or ("test" if mentions_test(folder) else None) for folder in folders}
    if len(set(places.values())) > 1:
        strays = [file for file in files["train"] if places[folder_of(file)] in ("val", "test")]
        problems.add_many("foreign_image", len(strays), strays)


def name_unannotated_images(used: Collection[str], tree: Tree, problems: Problems) -> None:
    """`used` has the images of every split, and the masks. Previews and loose pictures beside them do not count."""
    folders = set(map(folder_of, used))
    left = [file for file in tree.images if file not in used]
    stems = set(map(stem_of, used)) if left else set()
    others = (tree.derived_folders | {""}) - folders
    left = [f for f in left if folder_of(f) in folders or (folder_of(f) not in others and stem_of(f) not in stems)]
    problems.add_many("unannotated_image", len(left), left)


def measure_images(
    raw_split: RawSplit, paths: list[str | None], root: Path, apply_exif: bool, problems: Problems
) -> tuple[Images, np.ndarray]:
    """The usable images, and the position among them of each raw image (-1 if skipped)."""

    def measure(position: int) -> Size | str:
        try:
            return read_size(Path(str(paths[position])), apply_exif)
        except UnreadableImageError as error:
            return str(error)

    sizes = [
        _declared_size(image, raw_split) if path else None for image, path in zip(raw_split.images, paths, strict=True)
    ]
    unsized = [position for position, path in enumerate(paths) if path and sizes[position] is None]
    for position, size in zip(unsized, read_all(measure, unsized, "measuring images"), strict=True):
        if isinstance(size, str):
            problems.add("unreadable_image", f"{raw_split.images[position].file} ({size})")
            continue
        sizes[position] = size
        if not raw_split.minimal:
            problems.add("derived_size", raw_split.images[position].file)
    return _table(raw_split, [(path or "").removeprefix(f"{root}/") for path in paths], sizes)


def images_as_declared(raw_split: RawSplit) -> tuple[Images, np.ndarray]:
    """Like `measure_images`, for annotations that are scored without their images."""
    mask_sizes = {item.image: item.rle.size for item in raw_split.objects if item.rle and len(item.rle.size or ()) == 2}
    sizes: list[Size | None] = []
    for position, image in enumerate(raw_split.images):
        height, width = mask_sizes.get(position) or UNKNOWN_SIZE
        from_masks = image._replace(height=height, width=width)
        sizes.append(_declared_size(image, raw_split) or _declared_size(from_masks, raw_split) or UNKNOWN_SIZE)
    return _table(raw_split, [image.file for image in raw_split.images], sizes)


def _declared_size(image: RawImage, raw_split: RawSplit) -> Size | None:
    height, width = image.height or 0, image.width or 0
    if not (1 <= height < math.inf and 1 <= width < math.inf):
        return None
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{raw_split.origin}: {image.file} is declared as {width:.0f}x{height:.0f}, over the limit of "
            f"{MAX_PIXELS:,} pixels. Correct the size, or cut the image into parts."
        )
    return round(height), round(width)


def _table(raw_split: RawSplit, files: list[str], sizes: list[Size | None]) -> tuple[Images, np.ndarray]:
    # In order of id, which is the order in which pycocotools breaks ties between equal scores.
    order = sorted((p for p, size in enumerate(sizes) if size), key=lambda p: id_order(raw_split.images[p].id))
    positions = np.full(len(raw_split.images), -1)
    positions[order] = np.arange(len(order))
    images = Images(
        files=Ragged.from_strings(files[p] for p in order),
        ids=Ragged.from_strings(json.dumps(raw_split.images[p].id) for p in order),
        sizes=np.array([sizes[p] for p in order], np.int64).reshape(-1, 2),
        sources=np.zeros(len(order), np.int64),
    )
    return images, positions
