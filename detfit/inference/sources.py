"""What `predict` works through: image files or the frames of videos, always in the same order."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from detfit.datasets.formats.raw import ids_from_files
from detfit.datasets.formats.tree import Tree
from detfit.errors import OutageError, UserError, is_outage
from detfit.images.decoding import SUFFIXES, UnreadableImageError, decode
from detfit.images.scaling import AS_VIEWED, Scaling
from detfit.inference import video
from detfit.messages import listing, logger


class Item(NamedTuple):
    entry: dict[str, Any]  # its record in images.json, still without its size
    read: Callable[[], Image.Image]  # raises `UnreadableImageError`, or `OutageError` if its disk is away


@dataclass(frozen=True)
class ImageFiles:
    root: Path
    files: list[str]
    apply_exif: bool
    scaling: Scaling
    unreachable: frozenset[str] = frozenset()  # from the start, as a broken link is

    def count(self) -> int:
        return len(self.files)

    def __iter__(self) -> Iterator[Item]:
        ids = ids_from_files(self.files)
        numbers = ids if all(isinstance(own, int) for own in ids) else range(1, len(ids) + 1)
        del ids
        for image_id, file in zip(numbers, self.files, strict=True):
            yield Item({"id": image_id, "file_name": file}, partial(self._read, file))

    def _read(self, file: str) -> Image.Image:
        try:
            return decode(self.root / file, apply_exif=self.apply_exif, scaling=self.scaling)
        except UnreadableImageError as error:
            if file not in self.unreachable and is_outage(error.__cause__ or error):
                raise _gone(self.root / file, str(error)) from None
            raise


@dataclass(frozen=True)
class VideoFiles:
    root: Path
    files: list[str]
    unreachable: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        video.pyav()  # for its error

    def count(self) -> int:
        """Only an estimate, from the headers."""
        return sum(video.declared_frames(self.root / file) for file in self.files)

    def __iter__(self) -> Iterator[Item]:
        frames = ((file, frame) for file in self.files for frame in video.frames(self.root / file))
        for image_id, (file, frame) in enumerate(frames, 1):
            if frame.is_damaged and file not in self.unreachable:
                _require_readable(self.root / file)
            yield Item({"id": image_id, "file_name": file, "frame": frame.number, "seconds": frame.seconds}, frame.read)


Source = ImageFiles | VideoFiles


def find_source(
    source: str | None, apply_exif: bool, scaling: Scaling = AS_VIEWED, leave_out: Path | None = None
) -> Source:
    """The images of a file, folder or pattern, or its videos if it has no images. Nothing under `leave_out` counts."""
    if source is None:
        raise UserError("predict needs images. Add source=FILE, source=DIR or 'source=DIR/*.jpg'.")
    path = Path(source)
    if path.is_file():
        if path.suffix.lower() in video.SUFFIXES:
            return VideoFiles(path.parent, [path.name])
        return ImageFiles(path.parent, [path.name], apply_exif, scaling)
    if path.is_dir():
        tree = Tree(path)
        found = [os.path.join(path, file) for file in tree.files]  # noqa: PTH118
        if outputs := [name for name in tree.outputs_with_images if path / name != (leave_out and leave_out.parent)]:
            logger.warning(
                f"These folders hold what a detfit command wrote, and are left out: {listing(outputs, 3)}. To predict "
                "on one, give it as the source."
            )
    else:
        found = sorted(glob.glob(source, recursive=True))  # noqa: PTH207
    found = [file for file in found if not (leave_out and file.startswith(f"{leave_out}/"))]
    images, videos = ([f for f in found if f.lower().endswith(tuple(kind))] for kind in (SUFFIXES, video.SUFFIXES))
    if not images and not videos:
        raise UserError(
            f"source={source} has no images or videos. Give one, a folder of them, or a pattern that matches some."
        )
    if images and videos:
        logger.warning(f"Videos among images are left out: {listing(videos, 3)}. Give them alone, as 'source=*.mp4'.")
    chosen = images or videos
    root = path if path.is_dir() else Path(os.path.commonpath({file.rpartition("/")[0] or "/" for file in chosen}))
    files = [os.path.relpath(file, root) for file in chosen]
    unreachable = frozenset(file for file in files if not os.access(root / file, os.R_OK))
    return ImageFiles(root, files, apply_exif, scaling, unreachable) if images else VideoFiles(root, files, unreachable)


def _require_readable(path: Path) -> None:
    """FFmpeg has the same error for some damaged files as for a disk that fails."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 1))
            file.read()
    except OSError as error:
        raise _gone(path, error.strerror or str(error)) from None


def _gone(path: Path, reason: str) -> OutageError:
    return OutageError(
        f"Cannot read {path}: {reason}. It was there at the start, so its disk may be away. Once it is back, run the "
        "command again with the same run_dir."
    )
