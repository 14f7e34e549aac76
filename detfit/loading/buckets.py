"""A few sizes that all steps are padded to, so that a compiled network meets no new shape after the first ones."""

from collections.abc import Sequence

import numpy as np

from detfit.structures.geometry import Size


def choose_buckets(needed: Sequence[Size], largest: Size, count: int) -> list[Size]:
    """`largest`, which holds any step, and then whichever of the `needed` sizes saves the most padding on them."""
    sizes = np.array(needed)
    fits = (sizes[:, None] >= sizes).all(axis=2)
    pixels_in = np.where(fits, sizes.prod(axis=1)[:, None], np.inf)  # by bucket, for each size
    buckets, pixels = [largest], np.full(len(sizes), np.prod(largest))
    while len(buckets) < count and (savings := (pixels - pixels_in).clip(min=0).sum(axis=1)).any():
        buckets.append(needed[savings.argmax()])
        pixels = np.minimum(pixels, pixels_in[savings.argmax()])
    return sorted(buckets, key=np.prod)


def bucket_for(size: Size, buckets: Sequence[Size]) -> Size:
    """The smallest that holds `size`. Without buckets, `size` itself."""
    return next((bucket for bucket in buckets if bucket[0] >= size[0] and bucket[1] >= size[1]), size)
