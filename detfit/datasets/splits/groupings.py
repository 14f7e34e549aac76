"""The ways to put a source's images in groups: by name, as the user asks, or by guessing."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array  # type: ignore[import-untyped]
from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]

from detfit.datasets.formats.names import folder_of
from detfit.datasets.index import Split
from detfit.datasets.splits.groups import clip_keys, numbered, source_image, subject_keys
from detfit.errors import UserError
from detfit.images.fingerprints import copy_pairs, identical_pairs, similar_pairs


@dataclass(frozen=True)
class Groups:
    """A source's images in groups.

    Attributes:
        numbers: Each image's group.
        draws: For each group, a number from 0 to 1. The low ones are held out.
        description: What a group is, for the user.
    """

    numbers: np.ndarray
    draws: np.ndarray
    description: str


def by_name(files: Sequence[str]) -> Iterator[Groups]:
    """The folder counts only where it alone tells the images apart."""
    names = [source_image(file) for file in files]
    for keys in (names, [f"{folder_of(file)}/{name}" for file, name in zip(files, names, strict=True)]):
        draws, numbers = np.unique([_draw(key) for key in keys], return_inverse=True)
        yield Groups(numbers, draws, "images are told apart by their names alone")


def as_asked(split: Split, files: Sequence[str], fingerprints: np.ndarray, group_by: str) -> Groups:
    keys, description = _asked_keys(files, group_by)
    copies = np.vstack([identical_pairs(fingerprints), copy_pairs(fingerprints, similar_pairs(fingerprints))])
    return _joined(split, files, keys, copies, f"{description}, and copies of one picture stay together")


def _asked_keys(files: Sequence[str], group_by: str) -> tuple[list[str | None], str]:
    if group_by == "image":
        return [None] * len(files), "each image is a group"
    if group_by == "folder":
        return [f"{folder_of(file)}/" for file in files], "each folder is a group"
    if group_by == "clip":
        return [found[0] if (found := numbered(file)) else None for file in files], "each numbered series is a group"
    try:
        pattern = re.compile(group_by)
    except re.error as error:
        raise UserError(f"data.group_by={group_by} is no regular expression: {error}. Correct it.") from None
    matches = [pattern.search(file) for file in files]
    if missed := [file for file, found in zip(files, matches, strict=True) if not found]:
        raise UserError(
            f"data.group_by={group_by} does not match {len(missed)} of {len(files)} paths, such as {missed[0]}. Choose "
            "auto, folder, clip, image, name, or a regular expression that finds the group in every path."
        )
    keys: list[str | None] = [repr(found.groups() or found[0]) for found in matches if found]
    return keys, "paths with the same match are a group"


def guesses(
    split: Split,
    files: Sequence[str],
    fingerprints: np.ndarray,
    classes: Collection[str],
    share: float,
    folds: int | None,
) -> Iterator[Groups]:
    """From the grouping that keeps the most together to the one that keeps the least."""
    subjects, clips = subject_keys(files, classes), clip_keys(files, fingerprints, classes)
    identical, similar = identical_pairs(fingerprints), similar_pairs(fingerprints)
    by_picture = {
        "nearly identical pictures": np.vstack([identical, similar]),
        "copies of one picture": np.vstack([identical, copy_pairs(fingerprints, similar)]),
        "identical files": identical,
    }
    both = [subject or clip for subject, clip in zip(subjects, clips, strict=True)]
    own_clips = [None if subject else clip for subject, clip in zip(subjects, clips, strict=True)]
    by_path: list[tuple[list[str | None], list[str], str, dict[str, float]]]
    by_path = [(both, _examples("subjects", subjects) + _examples("clips", own_clips), "", {})]
    if any(subjects):
        by_path.append((clips, _examples("clips", clips), "there are too few subjects to hold out whole ones, so ", {}))
    if any(clips):
        stretches, draws = _stretches(files, clips, share, folds)
        cut = "each is cut into a stretch for each fold" if folds else "the last frames of each are held out"
        by_path.append((stretches, [], f"there are too few clips to hold out whole ones, so {cut}, and ", draws))
        by_path.append(([None] * len(files), [], "the clips cannot be divided, so only ", {}))
    roboflow = ["Roboflow's copies"] if any(".rf." in file for file in files) else []
    for keys, kinds, instead, draws in by_path:
        for pictures, pairs in by_picture.items():
            description = f"{instead}{', '.join([*kinds, *roboflow, pictures])} stay together"
            if pairs is not by_picture["nearly identical pictures"]:
                description += " (most pictures look alike, so likeness alone makes no group)"
            yield _joined(split, files, keys, pairs, description, draws)


def _examples(kind: str, keys: Sequence[str | None]) -> list[str]:
    found = sorted(key for key, images in Counter(keys).items() if key and images > 1)
    return [f"{len(found)} {kind} such as '{found[0].lstrip('/')}'"] if found else []


def _stretches(
    files: Sequence[str], clips: Sequence[str | None], share: float, folds: int | None
) -> tuple[list[str | None], dict[str, float]]:
    """Keys that cut each clip in two, or into `folds`, so that its sides seldom meet, and the draws that are fixed."""
    frames = [numbered(file) if clip else None for file, clip in zip(files, clips, strict=True)]
    by_clip: dict[str, list[int]] = {}
    for clip, number in filter(None, frames):
        by_clip.setdefault(clip, []).append(number)
    if folds:
        places = {
            (clip, number): place * folds // len(numbers)
            for clip, numbers in by_clip.items()
            for place, number in enumerate(sorted(numbers))
        }
        return [frame and f"{frame[0]} {places[frame]}" for frame in frames], {}
    cuts = {clip: sorted(numbers)[-max(1, round(share * len(numbers)))] for clip, numbers in by_clip.items()}
    keys = [frame and f"{frame[0]} {'end' if frame[1] >= cuts[frame[0]] else 'start'}" for frame in frames]
    return keys, {f"{clip} {part}": draw for clip in cuts for part, draw in (("end", 0.0), ("start", 1.0))}


def _joined(
    split: Split,
    files: Sequence[str],
    keys: Sequence[str | None],
    pairs: np.ndarray,
    description: str,
    fixed_draws: dict[str, float] | None = None,
) -> Groups:
    """Images are in one group if they have the same key or Roboflow source, or are linked by `pairs`."""
    names = [source_image(file) for file in files]
    # Names such as 1.jpg repeat between folders, so only Roboflow's link images.
    sources = [name if ".rf." in file else None for name, file in zip(names, files, strict=True)]
    links = np.vstack([pairs, _same(keys), _same(sources)])
    graph = coo_array((np.ones(len(links), bool), links.T), shape=(len(files), len(files)))
    numbers = connected_components(graph, directed=False)[1]
    # A group draws by its oldest image. Later images get higher ids, and copies get longer names than their originals.
    by_age = np.lexsort((split.images.ids.lengths, np.array([key is None for key in keys])))
    oldest = by_age[np.unique(numbers[by_age], return_index=True)[1]].tolist()
    draws = [(fixed_draws or {}).get(key, _draw(key)) for key in (keys[row] or names[row] for row in oldest)]
    return Groups(numbers, np.array(draws), description)


def _same(keys: Sequence[str | None]) -> np.ndarray:
    """(P, 2): each row that has a key, with the first that has the same."""
    first: dict[str, int] = {}
    return np.array([(first.setdefault(key, row), row) for row, key in enumerate(keys) if key], np.int64).reshape(-1, 2)


def _draw(key: str) -> float:
    return int.from_bytes(hashlib.sha256(key.encode(errors="surrogatepass")).digest()[:6]) / 2**48
