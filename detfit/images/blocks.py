"""Reading a window of a large image without decoding all of it.

A JPEG or a PNG can only be decoded from its beginning. So each image is cut into blocks once, at its own size and at
each half of it, and kept in the cache as a zip file. A JPEG's blocks are JPEGs again, at a quality that loses next
to nothing, and the others' are PNGs.
"""

import hashlib
import io
import json
import math
import zipfile
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

from filelock import FileLock
from PIL import Image

from detfit.errors import UserError
from detfit.images.decoding import UnreadableImageError, decode
from detfit.images.scaling import AS_VIEWED, Scaling
from detfit.storage import atomic_write, cache_folder, stamp_of
from detfit.structures.geometry import Size

_SIDE = 512
_MARGIN = 3  # pixels around a window that its resampling reads
_AS_JPEG = {"format": "JPEG", "quality": 97, "subsampling": 0}
_AS_PNG = {"format": "PNG", "compress_level": 1}


def read_window(
    path: Path, declared: Size, apply_exif: bool, box: Sequence[float], size: Size, scaling: Scaling = AS_VIEWED
) -> Image.Image:
    """The part x1 y1 x2 y2 of an image, in the pixels of its `declared` size, resized to `size`."""
    archive = _archive_of(path, declared, apply_exif, scaling)
    try:
        return _window(archive, declared, box, size)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile):  # not made yet, deleted since, or damaged
        lossy = path.suffix.lower() in (".jpg", ".jpeg")
        _cut_once(archive, lambda: decode(path, declared, apply_exif, 0, scaling), lossy)
        return _window(archive, declared, box, size)


def _archive_of(path: Path, declared: Size, apply_exif: bool, scaling: Scaling = AS_VIEWED) -> Path:
    try:
        stamp = stamp_of(path)
    except OSError as error:
        raise UnreadableImageError(error.strerror) from error
    key = json.dumps([str(path.absolute()), stamp, declared, apply_exif, scaling])
    return cache_folder() / "blocks" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.zip"


def _window(archive: Path, declared: Size, box: Sequence[float], size: Size) -> Image.Image:
    with zipfile.ZipFile(archive) as blocks:
        width, height, levels = json.loads(blocks.comment)
        shrink = (box[2] - box[0]) * width / declared[1] / size[1]
        level = min(levels - 1, max(0, math.floor(math.log2(shrink))))
        scales = [width / declared[1] / 2**level, height / declared[0] / 2**level] * 2
        x1, y1, x2, y2 = (value * scale for value, scale in zip(box, scales, strict=True))
        left, top = (max(0, math.floor(value) - _MARGIN) for value in (x1, y1))
        right, bottom = (
            min(math.ceil(v) + _MARGIN, math.ceil(side / 2**level)) for v, side in ((x2, width), (y2, height))
        )
        part = Image.new("RGB", (right - left, bottom - top))
        for x, y in product(range(left - left % _SIDE, right, _SIDE), range(top - top % _SIDE, bottom, _SIDE)):
            part.paste(Image.open(io.BytesIO(blocks.read(f"{level}/{x}/{y}"))), (x - left, y - top))
    within = (x1 - left, y1 - top, min(x2 - left, part.width), min(y2 - top, part.height))
    return part.resize(size[::-1], Image.Resampling.BILINEAR, within)


def _cut_once(archive: Path, read: Callable[[], Image.Image], lossy: bool) -> None:
    """Under a lock, or every worker that needs the image would hold all its pixels at the same time."""
    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(archive.with_suffix(".lock")):
            if not _is_whole(archive):
                with atomic_write(archive, sync=False) as file, zipfile.ZipFile(file, "w") as blocks:
                    _cut(read(), blocks, lossy)
    except OSError as error:
        raise UserError(
            f"Cannot keep the tiles' blocks in {archive.parent}: {error.strerror}. Set DETFIT_CACHE to a folder that "
            "has room for about three times the images."
        ) from error


def _is_whole(archive: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as blocks:
            return bool(blocks.comment) and blocks.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _cut(image: Image.Image, blocks: zipfile.ZipFile, lossy: bool) -> None:
    levels = 1 + max(0, math.ceil(math.log2(max(image.size) / _SIDE)))
    blocks.comment = json.dumps([*image.size, levels]).encode()
    for level in range(levels):
        for x, y in product(range(0, image.width, _SIDE), range(0, image.height, _SIDE)):
            block = image.crop((x, y, min(x + _SIDE, image.width), min(y + _SIDE, image.height)))
            block.save(content := io.BytesIO(), **_AS_JPEG if lossy else _AS_PNG)  # type: ignore[arg-type]
            blocks.writestr(f"{level}/{x}/{y}", content.getvalue())
        image = image.reduce(2)
