"""Reading the fingerprints of a split's images, with as little of each file as will do."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from detfit.datasets.index import Split
from detfit.datasets.threads import read_all
from detfit.images.decoding import UnreadableImageError, decode
from detfit.images.fingerprints import DIGEST_BYTES, THUMBNAIL_SIZE, appearance_of, digest_of, from_records
from detfit.storage import atomic_write, cache_folder

_MOST_DECODED_IMAGES, _MOST_DECODED_BYTES = 2000, 2**30
_COMPRESSED = (".jpg", ".jpeg", ".png", ".webp")
_SAMPLE_BYTES = 4096


def read_fingerprints(split: Split, decoded: bool, only: np.ndarray | None = None) -> np.ndarray:
    """A record for each image. Without `decoded` it has just the digest, which costs two short reads of the file.

    `only` says for each image whether to read it. The others get a record of zeros.
    """
    records = [b""] * len(split)
    paths, wanted = split.paths(), np.ones(len(split), bool) if only is None else only
    for number, source in enumerate(split.sources):
        files = []
        for position in np.flatnonzero(wanted & (split.images.sources == number)).tolist():
            if source.datasets and (record := source.fingerprints.get(split.images.files.string(position))):
                records[position] = record
            else:
                files.append(position)
        file_paths = [paths[position] for position in files]
        if decoded and files:
            largest = int(split.images.sizes[files].prod(axis=1).max())
            found = _decoded_records(file_paths, source.root, largest)
        else:
            found = [_digest(path) for path in file_paths]
        for position, record in zip(files, found, strict=True):
            records[position] = record
    return from_records(records)


def is_small(splits: Sequence[Split]) -> bool:
    """Whether decoding every image takes seconds at most."""
    if sum(map(len, splits)) > _MOST_DECODED_IMAGES:
        return False
    return sum(int(file_sizes(split).sum()) for split in splits) <= _MOST_DECODED_BYTES


def file_sizes(split: Split) -> np.ndarray:
    """In bytes; 0 for an image that is no file."""
    return np.array([status.st_size if (status := _status(path)) else 0 for path in split.paths()], np.int64)


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (making a Path costs more than the call)
    except OSError:
        return None


def _digest(path: str) -> bytes:
    """Empty if the file is, or cannot be read. Whoever loads the image reports that."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:  # noqa: PTH123 (as in `_status`)
        size = file.seek(0, os.SEEK_END)
        # A change anywhere in a compressed picture shifts all that follows, so its middle and its end stand for it.
        if size > 4 * _SAMPLE_BYTES and path.lower().endswith(_COMPRESSED):
            samples = (os.pread(file.fileno(), _SAMPLE_BYTES, start) for start in (size // 2, size - _SAMPLE_BYTES))
            return digest_of(b"".join([str(size).encode(), *samples]))
        if size:
            file.seek(0)
            return digest_of(file.read())
    return b""


def _decoded_records(paths: list[str], root: Path, largest_pixels: int) -> list[bytes]:
    """Each file is decoded once, and its record is cached until the file changes."""
    cache_path = cache_folder() / "fingerprints" / f"{digest_of(os.fsencode(root.absolute())).hex()}.msgpack"
    cache: dict[bytes, tuple[tuple[int, ...], bytes]] = {}
    with suppress(OSError, msgspec.DecodeError):
        cache = msgspec.msgpack.decode(cache_path.read_bytes(), type=dict[bytes, tuple[tuple[int, ...], bytes]])
    records, stale = {}, {}
    for path in paths:
        status = _status(path)
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status else ()
        cached_stamp, records[path] = cache.get(os.fsencode(path), ((), b""))
        if cached_stamp != stamp:
            stale[path] = stamp
    decoded = read_all(_decoded_record, list(stale), "comparing images", largest_pixels)
    for path, record in zip(stale, decoded, strict=True):
        records[path] = record
        if len(record) > DIGEST_BYTES:  # a failure may pass
            cache[os.fsencode(path)] = stale[path], record
    if stale:
        with suppress(OSError):
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(cache_path) as file:
                file.write(msgspec.msgpack.encode(cache))
    return [records[path] for path in paths]


def _decoded_record(path: str) -> bytes:
    digest = _digest(path)
    try:
        return digest + appearance_of(decode(Path(path), longest=2 * THUMBNAIL_SIZE[0]))
    except UnreadableImageError:
        return digest
