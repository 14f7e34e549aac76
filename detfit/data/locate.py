"""Finding a draft's images on disk, and their sizes where the annotations have none."""

import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from detfit.data.formats.draft import Draft, DraftImage, id_order
from detfit.data.formats.tree import Tree
from detfit.data.images import MAX_PIXELS, UnreadableImageError, read_size
from detfit.data.index import Images, Ragged
from detfit.data.problems import Problems
from detfit.errors import UserError
from detfit.structures import Size

_UNKNOWN_SIZE = (13_000, 13_000)  # for scoring boxes without images: as large as an image may be, so none is clipped


def locate_images(
    draft: Draft, split: str, root: Path, tree: Tree, apply_exif: bool, problems: Problems
) -> tuple[Images, np.ndarray]:
    """The usable images, searched for in `tree`, and the position among them of each draft image (-1 if skipped)."""
    paths = _find(draft, split, tree, problems)

    def measure(position: int) -> Size | str:
        try:
            return read_size(Path(str(paths[position])), apply_exif)
        except UnreadableImageError as error:
            return str(error)

    sizes = [_declared_size(image, draft) if path else None for image, path in zip(draft.images, paths, strict=True)]
    unsized = [position for position, path in enumerate(paths) if path and sizes[position] is None]
    with ThreadPoolExecutor(8) as pool:
        for position, size in zip(unsized, pool.map(measure, unsized), strict=True):
            if isinstance(size, str):
                problems.add("unreadable_image", f"{draft.images[position].file} ({size})")
                continue
            sizes[position] = size
            if not draft.normalised:
                problems.add("derived_size", draft.images[position].file)
    return _table(draft, [(path or "").removeprefix(f"{root}/") for path in paths], sizes)


def images_as_declared(draft: Draft) -> tuple[Images, np.ndarray]:
    """Like `locate_images`, for annotations that are scored without their images."""
    mask_sizes = {item.image: item.rle.size for item in draft.objects if item.rle and len(item.rle.size or ()) == 2}
    sizes: list[Size | None] = []
    for position, image in enumerate(draft.images):
        height, width = mask_sizes.get(position) or _UNKNOWN_SIZE
        from_masks = image._replace(height=height, width=width)
        sizes.append(_declared_size(image, draft) or _declared_size(from_masks, draft) or _UNKNOWN_SIZE)
    return _table(draft, [image.file for image in draft.images], sizes)


def _find(draft: Draft, split: str, tree: Tree, problems: Problems) -> list[str | None]:
    folder = draft.origin if draft.origin.is_dir() else draft.origin.parent
    near = os.path.relpath(folder, tree.root) if folder != tree.root and folder.is_relative_to(tree.root) else ""
    found = iter(tree.find_images([image.file for image in draft.images if image.path is None], split, near))
    paths: list[str | None] = []
    for image in draft.images:
        if image.path is not None:
            paths.append(str(image.path))
            continue
        file, how = next(found)
        paths.append(file and f"{tree.root}/{file}")
        if file is None:
            problems.add("missing_image", f"{image.file or f'image {image.id!r}'} ({how})")
        elif how == "relocated":
            problems.add("relocated_image", f"{image.file} -> {file}")
    return paths


def _declared_size(image: DraftImage, draft: Draft) -> Size | None:
    height, width = image.height or 0, image.width or 0
    if not (1 <= height < math.inf and 1 <= width < math.inf):
        return None
    if height * width > MAX_PIXELS:
        raise UserError(
            f"{draft.origin}: {image.file} is declared as {width:.0f}x{height:.0f}, over the limit of "
            f"{MAX_PIXELS:,} pixels. Correct the size, or cut the image into parts."
        )
    return round(height), round(width)


def _table(draft: Draft, files: list[str], sizes: list[Size | None]) -> tuple[Images, np.ndarray]:
    # In order of id, which is the order in which pycocotools breaks ties between equal scores.
    order = sorted((p for p, size in enumerate(sizes) if size), key=lambda p: id_order(draft.images[p].id))
    positions = np.full(len(draft.images), -1)
    positions[order] = np.arange(len(order))
    images = Images(
        files=Ragged.from_strings(files[p] for p in order),
        ids=Ragged.from_strings(json.dumps(draft.images[p].id) for p in order),
        sizes=np.array([sizes[p] for p in order], np.int64).reshape(-1, 2),
        sources=np.zeros(len(order), np.int64),
    )
    return images, positions
