"""From the values that a file stores, of any depth and in any number of bands, to the 8-bit RGB that a model sees."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from PIL import Image

from detfit.structures.geometry import Size


class Raster(NamedTuple):
    """An image as it is stored."""

    size: Size
    bands: int  # of all its pages
    deep: bool  # anything but unsigned 8-bit values
    read: Callable[[Sequence[int]], np.ndarray]  # (height, width, the bands asked for)
    ordinary: bool = True  # grey or RGB, with at most an alpha band
    for_pillow: bool = True  # it may be able to open it

    @classmethod
    def of_array(cls, values: np.ndarray) -> Self:
        """(H, W) or (H, W, bands)."""
        values = np.atleast_3d(values)
        height, width, count = values.shape
        return cls((height, width), count, values.dtype != np.uint8, lambda bands: values[..., bands], count <= 4)


class _Keys(Protocol):
    @property
    def bands(self) -> Sequence[int] | None: ...
    @property
    def pixel_range(self) -> tuple[float, float] | None: ...


class Scaling(NamedTuple):
    """The keys of `data` with these names. With neither, an image is shown as a viewer shows it."""

    bands: tuple[int, ...] | None = None
    pixel_range: tuple[float, float] | None = None  # the values of a deep image that become black and white

    @classmethod
    def of(cls, config: _Keys) -> Self:
        return cls(tuple(config.bands) if config.bands else None, config.pixel_range)

    @property
    def settings(self) -> dict[str, Any]:
        return {f"data.{key}": value and list(value) for key, value in self._asdict().items()}

    def applies_to(self, deep: bool) -> bool:
        return bool(self.bands or (deep and self.pixel_range))

    def read(self, raster: Raster) -> np.ndarray:
        """(H, W, 1 to 3), still as stored. Raises `ValueError` if the image lacks a band."""
        bands = self.bands or ((0, 1, 2) if raster.bands > 2 else (0,))
        if raster.bands == 1 and max(bands) < 3:  # grey is red, green and blue alike
            bands = (0,)
        if max(bands) >= raster.bands:
            raise ValueError(f"data.bands names band {max(bands)}, and it has only the bands 0 to {raster.bands - 1}")
        return raster.read(bands)

    def picture(self, raster: Raster) -> Image.Image:
        """RGB. Of fewer than three bands, the last is repeated."""
        values = self.read(raster)
        planes = [values[..., band] for band in range(values.shape[2])]
        if raster.deep:
            low, high = self.pixel_range or range_of_type(values)
            planes = [to_bytes(plane, low, high) for plane in planes]
        return Image.merge("RGB", [Image.fromarray(planes[min(band, len(planes) - 1)]) for band in range(3)])

    def values_for(self, picture: np.ndarray) -> np.ndarray:
        """The inverse of `picture`: (H, W, bands) stored values that give this one."""
        bands = self.bands or (0, 1, 2)
        values = np.zeros((*picture.shape[:2], max(2, *bands) + 1), np.uint8)
        values[..., bands] = picture[..., : len(bands)]
        if self.pixel_range is None:
            return values
        low, high = self.pixel_range
        return (low + values * ((high - low) / 255)).astype(np.float32)


AS_VIEWED = Scaling()


def range_of_type(values: np.ndarray) -> tuple[float, float]:
    """For a model that has no range of its own."""
    most = np.nan_to_num(values).max() if values.dtype.kind == "f" else np.inf
    return 0, next((top for top in (1, 255) if most <= top), 65535)


def to_bytes(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """NaN becomes black."""
    scaled = values.astype(np.result_type(values.dtype, np.float32))
    np.nan_to_num(scaled, copy=False, nan=low).clip(low, high, out=scaled)
    scaled -= low
    scaled *= 255 / (high - low)
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
