"""Guessing which images show the same subject, from their folders, their names and their pictures.

A group's key is made from an image's own path wherever it can be, so that it stays the same as the dataset grows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from posixpath import commonpath

import numpy as np

from detfit.datasets.formats.names import folded, folder_of, path_parts, split_named_in, stem_of
from detfit.images.fingerprints import contrast

_MANY = 5  # this many folders or series are more likely subjects than kinds of image
_LEAST_FRAMES = 6  # for the pictures to show that a series is a clip
_FURTHER_FRAMES = 15
_FRAME_DISTANCE_SHARE = 0.7  # of the distance between pictures that far apart; for unrelated photos it is about 1

_NUMBERED = re.compile(r"(|.*[^a-z0-9]|(?:.*[^a-z0-9])?[a-z]+|.*[g-z])(\d+)[^a-z0-9]*(?:(?:jpe?g|png|bmp|tiff?))?")
_SUBJECT = re.compile(r"(?<![a-z])(patient|case|subject|study|participant|specimen)[ _-]?\d+")
_CLIP_WORDS = re.compile(r"frame|slice|video|(?<![a-z])(vid|clip|seq|sequence|mp4|mov|avi|mkv)(?![a-z])")
_PLAIN_NAME = re.compile(r"[\W_]*(|img|images?|dsc[nf]?|photo|pic|picture|file|train|(19|20)\d\d)[\W_]*")
_PLAIN_FOLDER = re.compile(r"(batch|part|set|data|dataset|images?|imgs?|photos?|upload|export|task|job|v)[\W_]*\d*")


def source_image(file: str) -> str:
    """The name that an image shares with its augmented copies, which Roboflow calls `name_jpg.rf.<hash>.jpg`."""
    return stem_of(file).partition(".rf.")[0]


def numbered(file: str) -> tuple[str, int] | None:
    """The series that a file belongs to, and its number there: `a/clip_012.jpg` gives `a/clip_` and 12."""
    found = _NUMBERED.fullmatch(source_image(file))
    return (f"{folder_of(file)}/{found[1]}", int(found[2])) if found else None


def subject_keys(files: Sequence[str], classes: Collection[str]) -> list[str | None]:
    """For each file, the folder or the part of its name that stands for one subject, as `patient_07` does."""
    folders = {folder: path_parts(folded(folder)) for folder in set(map(folder_of, files))}
    shared = len(path_parts(commonpath(["/".join(parts) for parts in folders.values()])))
    class_names = set(map(_letters_and_digits, classes))

    def may_be_subject(name: str) -> bool:
        return not (_letters_and_digits(name) in class_names or _PLAIN_FOLDER.fullmatch(name) or split_named_in(name))

    candidates = {folder: list(filter(may_be_subject, parts[shared:])) for folder, parts in folders.items()}
    outermost = {folder: names[0] for folder, names in candidates.items() if names}
    innermost = {folder: names[-1] for folder, names in candidates.items() if names}
    stems = Counter(map(stem_of, files))
    # Views of one subject are called alike in every folder: front.jpg, side.jpg.
    with_views = {folder_of(file) for file in files if stems[stem := stem_of(file)] > 1 and not numbered(stem)}
    many = len(set(outermost.values())) >= _MANY

    keys: dict[str, str | None] = {}
    for folder, names in candidates.items():
        keys[folder] = next((name for name in names if re.search(r"\d", name)), None)
        if keys[folder] is None and names and (many or folder in with_views):
            keys[folder] = (outermost if many else innermost)[folder]
    return [found[0] if (found := _SUBJECT.search(stem_of(file))) else keys[folder_of(file)] for file in files]


def clip_keys(files: Sequence[str], fingerprints: np.ndarray, classes: Collection[str]) -> list[str | None]:
    """For each frame of a clip, its series. A camera numbers its photos too, so a number alone is not enough."""
    series: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for row, file in enumerate(files):
        if found := numbered(file):
            series[found[0]].append((found[1], row))
    class_names = set(map(_letters_and_digits, classes))
    prefixes = {key: key.rpartition("/")[2] for key in series}
    named = {
        key
        for key, prefix in prefixes.items()
        if not _PLAIN_NAME.fullmatch(prefix) and _letters_and_digits(prefix) not in class_names
    }
    several = len({prefixes[key] for key in named if len(series[key]) > 1})

    keys: list[str | None] = [None] * len(files)
    for key, frames in series.items():
        rows = [row for _, row in sorted(frames)]
        has_id = several > 1 and re.search(r"\d", prefixes[key])  # as in cam2_0001
        by_name = _CLIP_WORDS.search(prefixes[key]) or (key in named and (has_id or several >= _MANY))
        if by_name or _is_continuous(fingerprints[rows]):
            for row in rows:
                keys[row] = key
    return keys


def _is_continuous(frames: np.ndarray) -> bool:
    """Whether each picture is much more like the next than like one a little further on.

    One from far along would not do: photos that are sorted by place or by class differ more from those too.
    """
    sketches = frames["sketch"][contrast(frames) > 0].astype(np.float32)
    if len(sketches) < _LEAST_FRAMES:
        return False
    near = np.linalg.norm(np.diff(sketches, axis=0), axis=1)
    lag = min(_FURTHER_FRAMES, len(sketches) // 2)
    far = np.linalg.norm(sketches[lag:] - sketches[:-lag], axis=1)
    # Not the median: photos that were each taken twice have every other distance near zero.
    return bool(np.quantile(near, 0.7) < _FRAME_DISTANCE_SHARE * np.median(far))


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]+", "", folded(name))
