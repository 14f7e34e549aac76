import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detfit.structures.rle import rle_edges, rle_of
from detfit.structures.run_lengths import edges_of


@pytest.mark.parametrize("share", [0, 0.0001, 0.03, 0.5, 0.999, 1])
@pytest.mark.parametrize("size", [(1, 1), (7, 5), (300, 1100)])
def test_the_strings_are_those_of_pycocotools(size, share):
    pixels = np.random.default_rng(0).random(size) < share
    expected = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    assert rle_of(edges_of(pixels), size) == {"size": list(size), "counts": expected["counts"].decode()}
    np.testing.assert_array_equal(rle_edges([expected])[0], edges_of(pixels))
