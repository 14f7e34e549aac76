"""Copying a split's images into one flat folder, which is the layout that every tool imports."""

import shutil
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path, PurePosixPath

from detfit.datasets.formats.names import folded, path_parts
from detfit.datasets.problems import Problems
from detfit.datasets.writers.records import LabelledImage
from detfit.images.decoding import SUFFIXES, UnreadableImageError, decode, has_orientation, read_size
from detfit.images.scaling import Scaling
from detfit.storage import with_ending

_RENAMED = "images share a name with another or have a very long one, and their copies were renamed"
_REDRAWN = "images are turned or scaled against their labels, and were saved anew as they were labelled"
_RARE = "images are in a format that other tools pass over, and were saved anew as PNG"
_RARE_SUFFIXES = (".gif", ".ppm", ".pgm")
_UNREADABLE = "images cannot be read, and were left out"
_JPEG_QUALITY = 95
_LONGEST_ENDING = ".json"


def copy_images(
    images: Iterable[LabelledImage], folder: Path, apply_exif: bool, scaling: Scaling, changes: Problems
) -> Iterator[LabelledImage]:
    """Yields each image once it is in `folder`, under the name that it has there."""
    folder.mkdir(parents=True)
    taken: set[str] = set()
    for image in images:
        stem = _free_stem(image.file, taken)
        try:
            name = _copy(image, folder, stem, apply_exif, scaling, changes)
        except UnreadableImageError as error:
            changes.add(_UNREADABLE, f"{image.file} ({error})")
            continue
        taken.add(folded(stem))
        if stem != PurePosixPath(image.file).stem:
            changes.add(_RENAMED, f"{image.file} -> {name}")
        yield image._replace(file=name)


def _free_stem(file: str, taken: set[str]) -> str:
    """Stems have to differ, since they name the label files, and by more than case, which some systems ignore."""
    path = PurePosixPath(file)
    with_folders = "_".join([*path_parts(str(path.parent)), path.stem])
    stems = map(_shortened, chain([path.stem, with_folders], (f"{with_folders}_{number}" for number in count(2))))
    return next(stem for stem in stems if folded(stem) not in taken)


def _shortened(stem: str) -> str:
    """With room for the ending of the image and of its labels."""
    return with_ending(Path(stem), _LONGEST_ENDING).name.removesuffix(_LONGEST_ENDING)


def _copy(image: LabelledImage, folder: Path, stem: str, apply_exif: bool, scaling: Scaling, changes: Problems) -> str:
    """Byte for byte, wherever a tool that obeys EXIF then sees the frame of the labels."""
    pixels, suffix = image.pixels, PurePosixPath(image.file).suffix
    suffix = ".jpg" if suffix.lower() == ".jfif" else suffix
    if isinstance(pixels, Path):
        is_as_labelled = read_size(pixels) == image.size and (apply_exif or not has_orientation(pixels))
        if is_as_labelled and suffix.lower() in SUFFIXES.difference(_RARE_SUFFIXES):
            return Path(shutil.copyfile(pixels, folder / f"{stem}{suffix}")).name
        pixels = decode(pixels, image.size, apply_exif, scaling=scaling).resize(image.size[::-1])
        changes.add(_RARE if is_as_labelled else _REDRAWN, image.file)
    name = stem + (suffix if suffix.lower() in (".jpg", ".jpeg") else ".png")
    pixels.save(folder / name, quality=_JPEG_QUALITY)
    return name
