"""Telling pictures apart by their content: the same file, a copy that was saved again, or a similar picture."""

import base64
import hashlib
from collections.abc import Iterable, Sequence

import imagehash
import numpy as np
from PIL import Image

DIGEST_BYTES = 8
_HASH_SIDE = 16
_HASH_BYTES = _HASH_SIDE**2 // 8
_SKETCH_SIDE, _SKETCH_VALUES = 32, 32
THUMBNAIL_SIZE = (4 * _HASH_SIDE, 4 * _HASH_SIDE)

FINGERPRINT = np.dtype([("digest", "<u8"), ("hash", "u1", _HASH_BYTES), ("sketch", "<f2", _SKETCH_VALUES)])
"""One image's record. Checkpoints store it, so its meaning must not change.

digest: of the file's bytes; 0 for a file that is empty or cannot be read.
hash: the perceptual hash.
sketch: random projections of a thumbnail. The distance between two is that of the thumbnails, in grey levels, and the
    picture cannot be rebuilt from them. Zeros where the picture was not decoded.
"""

_SIMILAR_BITS = 48  # of 256; unrelated pictures differ in about 128
_COPY_GREY_LEVELS, _COPY_SHARE_OF_CONTRAST = 2.0, 0.06
_COPY_GAINS = (0.8, 1.25)
_LEAST_CONTRAST = 1.0  # the hash of a flat picture says nothing
_MOST_COPIES = 5
_NEIGHBOURS = 8

# Signs from a hash function, because NumPy does not promise to keep its random streams.
_BITS = np.frombuffer(hashlib.shake_128(b"sketch").digest(_SKETCH_VALUES * _SKETCH_SIDE**2 // 8), np.uint8)
_PROJECTION = (2.0 * np.unpackbits(_BITS).reshape(_SKETCH_VALUES, -1) - 1) / (_SKETCH_SIDE * _SKETCH_VALUES**0.5)


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:DIGEST_BYTES]


def appearance_of(picture: Image.Image) -> bytes:
    """The part of a record that follows the digest."""
    thumbnail = picture.convert("L").resize(THUMBNAIL_SIZE, Image.Resampling.BILINEAR)
    bits = np.packbits(imagehash.phash(thumbnail, _HASH_SIDE).hash)
    pixels = np.asarray(thumbnail.resize((_SKETCH_SIDE, _SKETCH_SIDE), Image.Resampling.BILINEAR), np.float64).ravel()
    return bits.tobytes() + (_PROJECTION * (pixels - pixels.mean())).sum(axis=1).astype("<f2").tobytes()


def from_records(records: Iterable[bytes]) -> np.ndarray:
    """A record may end after its digest, or be empty."""
    return np.frombuffer(b"".join(record.ljust(FINGERPRINT.itemsize, b"\0") for record in records), FINGERPRINT)


def to_text(fingerprints: np.ndarray) -> list[str]:
    return [base64.b64encode(row.tobytes().rstrip(b"\0")).decode() for row in fingerprints]


def from_text(texts: Sequence[str]) -> np.ndarray:
    return from_records(map(base64.b64decode, texts))


def contrast(fingerprints: np.ndarray) -> np.ndarray:
    """About the standard deviation of each picture's grey levels, or 0 where it was not decoded."""
    return np.linalg.norm(fingerprints["sketch"].astype(np.float32), axis=1)


def identical_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """(P, 2) rows: each repeat of a file, with its first occurrence."""
    _, first, inverse = np.unique(fingerprints["digest"], return_index=True, return_inverse=True)
    repeats = np.flatnonzero((first[inverse] != np.arange(len(inverse))) & (fingerprints["digest"] != 0))
    return np.column_stack([first[inverse[repeats]], repeats])


def similar_pairs(fingerprints: np.ndarray) -> np.ndarray:
    """(P, 2) rows whose perceptual hashes are close. Of identical files, only the first takes part.

    Close hashes agree in long runs of bits, so they are neighbours in some order that sorts by such a run. Comparing
    neighbours alone keeps the work linear.
    """
    rows = np.setdiff1d(np.flatnonzero(contrast(fingerprints) >= _LEAST_CONTRAST), identical_pairs(fingerprints)[:, 1])
    hashes, codes = np.ascontiguousarray(fingerprints["hash"][rows]), [np.zeros(0, np.int64)]
    for first in range(0, _HASH_BYTES, 2):
        run = hashes.take(range(first, first + 8), axis=1, mode="wrap").view(">u8")[:, 0]
        order = np.argsort(run.astype(np.uint64), kind="stable")
        words = hashes.view(np.uint64)[order].T.copy()
        for step in range(1, _NEIGHBOURS + 1):
            bits = np.bitwise_count(words[:, step:] ^ words[:, :-step]).sum(axis=0, dtype=np.uint16)
            close = np.flatnonzero(bits <= _SIMILAR_BITS)
            one, other = order[close], order[close + step]
            codes.append(np.minimum(one, other) * len(rows) + np.maximum(one, other))
    return rows[np.column_stack(np.divmod(np.unique(np.concatenate(codes)), max(1, len(rows))))]


def copy_pairs(fingerprints: np.ndarray, similar: np.ndarray) -> np.ndarray:
    """Those of the `similar` pairs that are one picture: saved again, resized or a little brighter.

    A fixed camera gives close hashes too. Its pictures differ where the objects are, and where those are too small to
    show, a picture matches many others or resembles all of them.
    """
    one, other = (fingerprints["sketch"][rows].astype(np.float32) for rows in similar.T)
    contrasts = contrast(fingerprints)[similar]
    gains = (contrasts[:, :1] / contrasts[:, 1:]).clip(*_COPY_GAINS) ** 0.5
    tolerances = np.maximum(_COPY_GREY_LEVELS, _COPY_SHARE_OF_CONTRAST * contrasts.min(axis=1))
    pairs = similar[np.linalg.norm(one / gains - other * gains, axis=1) <= tolerances]
    matches, resemblances = (np.bincount(found.ravel(), minlength=len(fingerprints)) for found in (pairs, similar))
    other_files = len(fingerprints) - len(identical_pairs(fingerprints)) - 1
    shows_fixed_scene = (matches > _MOST_COPIES) | (resemblances == other_files)
    return pairs[~shows_fixed_scene[pairs].any(axis=1)]


def copies_in(fingerprints: np.ndarray, others: np.ndarray) -> dict[int, int]:
    """By row of `fingerprints`, a row of `others` that is the same file or a copy of the picture."""
    both = np.concatenate([fingerprints, others])
    rows = {digest: row for row, digest in enumerate(others["digest"].tolist()) if digest}
    pairs = both["digest"][copy_pairs(both, similar_pairs(both))]
    copied = {one: rows[other] for one, other in np.vstack([pairs, pairs[:, ::-1]]).tolist() if other in rows} | rows
    return {row: copied[digest] for row, digest in enumerate(fingerprints["digest"].tolist()) if digest in copied}
