"""What `predict` works through: image files and the frames of videos, always in the same order."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from detfit.datasets.formats.raw import ids_from_files
from detfit.datasets.formats.tree import Tree
from detfit.errors import OutageError, UserError, is_outage
from detfit.images import decoding
from detfit.images.decoding import UnreadableImageError, decode, is_animated, read_size
from detfit.images.scaling import AS_VIEWED, Scaling
from detfit.inference import video
from detfit.messages import counted, listing, logger

# Pictures that `decode` reads, and then those that it can only name.
_IMAGE_SUFFIXES = decoding.SUFFIXES | {
    ".jpe", ".mpo", ".apng", ".pnm", ".pbm", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".jpf", ".jpx",
    ".jxl", ".jxr", ".tga", ".pcx", ".psd", ".svg", ".exr", ".hdr", ".dcm", ".fits", ".czi", ".nd2", ".svs", ".ndpi",
    ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw",
}  # fmt: skip
_ANIMATION_SUFFIXES = (".gif", ".apng")  # FFmpeg cannot decode an animated WebP
_TEXT_SUFFIXES = frozenset({".txt", ".json", ".jsonl", ".xml", ".csv", ".tsv", ".yaml", ".yml", ".md", ".xmp", ".aae"})


class Item(NamedTuple):
    entry: dict[str, Any]  # its record in images.json, still without its size
    read: Callable[[], Image.Image]  # raises `UnreadableImageError`, or `OutageError` if its disk is away
    images: int = 1  # that it stands for; the lost end of a video is one item


@dataclass(frozen=True)
class Source:
    root: Path
    images: list[str]
    videos: list[str]
    apply_exif: bool
    scaling: Scaling
    unreachable: frozenset[str] = frozenset()  # from the start, as a broken link is

    @property
    def files(self) -> list[str]:
        return self.images + self.videos

    def count(self) -> int:
        """For videos only an estimate, from their headers."""
        return len(self.images) + sum(video.declared_frames(self.root / file) for file in self.videos)

    def __iter__(self) -> Iterator[Item]:
        ids = ids_from_files(self.images)
        are_numbers = not self.videos and all(isinstance(own, int) for own in ids)
        numbers = ids if are_numbers else range(1, len(ids) + 1)
        del ids
        for image_id, file in zip(numbers, self.images, strict=True):
            yield Item({"id": image_id, "file_name": file}, partial(self._read, file))
        frames = ((file, frame) for file in self.videos for frame in video.frames(self.root / file))
        for image_id, (file, frame) in enumerate(frames, len(self.images) + 1):
            if frame.lost and file not in self.unreachable:
                _require_readable(self.root / file)
            entry = {"id": image_id, "file_name": file, "frame": frame.number, "seconds": frame.seconds}
            yield Item(entry, frame.read, frame.lost or 1)

    def _read(self, file: str) -> Image.Image:
        try:
            return decode(self.root / file, apply_exif=self.apply_exif, scaling=self.scaling)
        except UnreadableImageError as error:
            if file not in self.unreachable and is_outage(error.__cause__ or error):
                raise _gone(self.root / file, str(error)) from None
            raise


def find_source(
    source: str | None, apply_exif: bool, scaling: Scaling = AS_VIEWED, leave_out: Path | None = None
) -> Source:
    """The images and videos of a file, folder or pattern. Nothing under `leave_out` counts."""
    if source is None:
        raise UserError("predict needs images. Add source=FILE, source=DIR or 'source=DIR/*.jpg'.")
    path = Path(source)
    by_kind: dict[str, list[str]] = {"image": [], "video": [], "text": [], "other": []}
    if path.is_file():
        by_kind["video" if _kind_of(path) == "video" else "image"].append(source)
    else:
        for file in _files_in(source, leave_out):
            if not (leave_out and file.startswith(f"{leave_out}/")):
                by_kind[_kind_of(Path(file))].append(file)
    if others := by_kind["other"]:
        logger.warning(
            f"Not known as images or videos, and left out: {counted(len(others), 'file')}, {listing(others)}"
        )
    if not (chosen := by_kind["image"] + by_kind["video"]):
        raise UserError(
            f"source={source} has no images or videos. Give one, a folder of them, or a pattern that matches some."
        )
    if rare := [file for file in by_kind["image"] if Path(file).suffix.lower() not in decoding.SUFFIXES]:
        logger.info(f"Also taken for images, though `train` would not look for them: {listing(rare)}")
    if not by_kind["image"]:
        video.pyav()  # for its error. Beside images, each video is named with it
    root = path if path.is_dir() else Path(os.path.commonpath({Path(file).parent for file in chosen}))
    images, videos = ([os.path.relpath(file, root) for file in by_kind[kind]] for kind in ("image", "video"))
    unreachable = frozenset(file for file in images + videos if not os.access(root / file, os.R_OK))
    return Source(root, images, videos, apply_exif, scaling, unreachable)


def _files_in(source: str, leave_out: Path | None) -> list[str]:
    path = Path(source)
    if not path.is_dir():
        return sorted(file for file in glob.glob(source, recursive=True) if not Path(file).is_dir())  # noqa: PTH207
    tree = Tree(path)
    if outputs := [name for name in tree.outputs_with_images if path / name != (leave_out and leave_out.parent)]:
        logger.warning(
            f"These folders hold what a detfit command wrote, and are left out: {listing(outputs, 3)}. To predict "
            "on one, give it as the source."
        )
    return [os.path.join(path, file) for file in tree.files]  # noqa: PTH118


def _kind_of(path: Path) -> str:
    """By its suffix, or where that says nothing by its header."""
    suffix = path.suffix.lower()
    if suffix in video.SUFFIXES or (suffix in _ANIMATION_SUFFIXES and is_animated(path)):
        return "video"
    if suffix in _IMAGE_SUFFIXES:
        return "image"
    if suffix in _TEXT_SUFFIXES:
        return "text"
    with suppress(UnreadableImageError):
        if path.is_file() and read_size(path):
            return "image"
    return "other"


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
