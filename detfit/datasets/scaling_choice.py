"""Choosing the scaling from a sample of the training images, and refusing one that makes them flat."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from detfit.config.data import Data
from detfit.datasets.dataset import Dataset
from detfit.datasets.index import Split
from detfit.datasets.problems import Problems
from detfit.images.decoding import DEEP_SUFFIXES, UnreadableImageError, decode, stored
from detfit.images.scaling import Raster, Scaling
from detfit.messages import logger

_KEYS = ("data.bands", "data.pixel_range")
_MOST_HEADERS = 1024
_MOST_MEASURED = 64
_MOST_SHOWN = 8
_MOST_PIXELS = 2**28  # no further image is read after these
_VALUES_OF_AN_IMAGE, _VALUES_OF_A_BOX, _MOST_BOXES = 2**15, 2**8, 32
_CLIPPED_SHARE, _CLIPPED_SHARE_IN_BOXES = 0.001, 0.01
_NO_DATA = (-32768, -32767, -9999)  # what maps fill their gaps with
_LARGEST_VALUE = 1e30  # and likewise
_SATURATED = 65535
_FLAT_LEVELS = 20  # 12 bits divided by 257 have 16
_STRAY_SHARE = 1e-5
_SHOWN_SIDE = 512


class _Example(NamedTuple):
    path: Path
    name: str
    boxes: np.ndarray  # x1 y1 x2 y2, in fractions of the sides


def settle_scaling(dataset: Dataset, auto_keys: Collection[str]) -> Dataset:
    """For a new run: the dataset with the scaling that its training images need. What is found joins its problems."""
    train = next(iter(dataset.splits.values()))
    scaling = _measure(_examples(train), dataset.scaling, auto_keys, dataset.problems)
    labelled = list(islice((example for example in _examples(train) if len(example.boxes)), _MOST_SHOWN))
    if flat := _mostly_flat(labelled, scaling):
        own = _measure(iter(labelled), Scaling(), _KEYS, Problems())
        is_the_scaling = own != scaling and not _mostly_flat(labelled, own)
        dataset.problems.add_many("wrong_scaling" if is_the_scaling else "mostly_flat", len(flat), flat)
    return dataset.with_scaling(scaling)


def require_fitting_scaling(count: int, path_of: Callable[[int], Path], config: Data) -> None:
    """For a trained model, whose scaling stays as it is whatever images it is given."""
    paths, found, scaling = map(path_of, _shuffled(count)[:_MOST_SHOWN]), Problems(), Scaling.of(config)
    examples = [_Example(path, str(path), np.zeros((0, 4))) for path in paths]
    own = _measure(iter(examples), scaling, ["data.pixel_range"] if scaling.bands else _KEYS, found)
    deep = [example for example in examples if example.name in found.examples.get("deep_image", ())]
    problems = Problems.of(config)
    if own.pixel_range and (flat := _mostly_flat(deep, scaling)) and not _mostly_flat(deep, own):
        remedy = "if they show the same things in other units, add 'data.pixel_range=[{},{}]'".format(*own.pixel_range)
        problems.add_many("wrong_scaling", len(flat), [f"{flat[0]} is nearly flat in the model's range; {remedy}"])
    if own.bands and not scaling.bands:
        remedy = f"add 'data.bands=[{','.join(map(str, own.bands))}]' or the like"
        problems.add("wrong_scaling", f"they have bands or pages that the model was not trained on; {remedy}")
    problems.raise_refusals()
    for line in problems.lines():
        logger.warning(line)


def is_flat(picture: Image.Image) -> bool:
    """Whether each band's values, but for a few stray pixels, lie within a few grey levels."""
    counts = np.reshape(picture.histogram(), (3, 256)).cumsum(axis=1)
    stray = math.ceil(_STRAY_SHARE * counts[0, -1])
    return bool(((counts > stray) & (counts < counts[0, -1] - stray)).sum(axis=1).max() < _FLAT_LEVELS)


def _shuffled(count: int) -> list[int]:
    """The seed plays no part, so every run on a dataset gets the same scaling."""
    return np.random.default_rng(0).permutation(count)[:_MOST_HEADERS].tolist()


def _examples(split: Split) -> Iterator[_Example]:
    for position in _shuffled(len(split)):
        if not split.source(position).datasets:  # a user's dataset gives finished pictures
            boxes = split.objects.boxes[split.object_rows(position)[:_MOST_BOXES]]
            corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) / (split.size(position)[::-1] * 2)
            yield _Example(split.path(position), split.name(position), corners)


def _measure(examples: Iterator[_Example], given: Scaling, auto_keys: Collection[str], problems: Problems) -> Scaling:
    """One range for all bands, which keeps their colours."""
    picks_bands, picks_range = "data.bands" in auto_keys, "data.pixel_range" in auto_keys
    counts, everywhere, in_boxes, measured, pixels = [], [], [], 0, 0
    for example in examples if picks_bands or picks_range else ():
        if example.path.suffix.lower() not in DEEP_SUFFIXES:
            continue
        with suppress(UnreadableImageError), stored(example.path) as raster:  # whoever loads it names the damage
            if not raster.deep and raster.ordinary and raster.bands in (1, 3):
                continue
            own = given
            if picks_bands and (not raster.ordinary or (raster.bands in (2, 4) and not _ends_in_alpha(raster))):
                own = Scaling(tuple(range(min(3, raster.bands))))
                counts.append(raster.bands)
                problems.add("fourth_band" if raster.ordinary else "many_bands", f"{example.name} ({raster.bands})")
            if picks_range and raster.deep:
                values = own.read(raster)
                everywhere.append(_some(values, _VALUES_OF_AN_IMAGE))
                for x1, y1, x2, y2 in np.rint(example.boxes * (values.shape[1::-1] * 2)).astype(int).clip(0):
                    in_boxes.append(_some(values[y1:y2, x1:x2], _VALUES_OF_A_BOX))
                problems.add("deep_image", example.name)
            measured, pixels = measured + 1, pixels + math.prod(raster.size)
        if measured == _MOST_MEASURED or pixels >= _MOST_PIXELS:
            break
    return Scaling(
        tuple(range(min(3, *counts))) if counts else given.bands,
        _range(np.concatenate(everywhere), np.concatenate([[], *in_boxes])) if everywhere else given.pixel_range,
    )


def _ends_in_alpha(raster: Raster) -> bool:
    """Programs mark any fourth band as alpha. A real one leaves much of what is visible opaque."""
    alpha = raster.read([raster.bands - 1])
    opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    return bool(4 * np.count_nonzero(alpha >= 0.98 * opaque) > np.count_nonzero(alpha))


def _some(values: np.ndarray, count: int) -> np.ndarray:
    step = max(1, math.isqrt(values.size // count))
    some = values[::step, ::step].astype(np.float64).ravel()
    return some[(np.abs(some) < _LARGEST_VALUE) & ~np.isin(some, _NO_DATA)]


def _range(everywhere: np.ndarray, in_boxes: np.ndarray) -> tuple[float, float]:
    """Hot pixels are clipped. Objects can be as rare as those, so their values are looked at by themselves."""
    parts = ((everywhere[everywhere != _SATURATED], _CLIPPED_SHARE), (in_boxes, _CLIPPED_SHARE_IN_BOXES))
    ends = [end for some, share in parts if len(some) for end in np.quantile(some, (share, 1 - share), method="lower")]
    for values in (ends, everywhere):
        if len(values) and (low := float(f"{np.min(values):.8g}")) < (high := float(f"{np.max(values):.8g}")):
            return low, high
    return 0.0, float(_SATURATED)


def _mostly_flat(examples: Sequence[_Example], scaling: Scaling) -> list[str]:
    """The flat ones, if they are most. One alone is a blank picture."""
    flat, shown, pixels = [], 0, 0
    for example in examples:
        with suppress(UnreadableImageError):
            picture = decode(example.path, longest=_SHOWN_SIDE, scaling=scaling)
            if is_flat(picture):
                flat.append(example.name)
            shown, pixels = shown + 1, pixels + math.prod(picture.size)
        if 2 * (shown - len(flat)) >= len(examples) or pixels >= _MOST_PIXELS:
            break
    return flat if 2 * len(flat) > shown else []
