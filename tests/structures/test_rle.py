import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detfit.structures.rle import rle_edges, rle_of
from detfit.structures.run_lengths import cropped, edges_of, iou_of, union_of


@pytest.mark.parametrize("share", [0, 0.0001, 0.03, 0.5, 0.999, 1])
@pytest.mark.parametrize("size", [(1, 1), (7, 5), (300, 1100)])
def test_the_strings_are_those_of_pycocotools(size, share):
    pixels = np.random.default_rng(0).random(size) < share
    expected = coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    assert rle_of(edges_of(pixels), size) == {"size": list(size), "counts": expected["counts"].decode()}
    np.testing.assert_array_equal(rle_edges([expected])[0], edges_of(pixels))


@pytest.mark.parametrize("seed", range(5))
def test_edges_are_joined_cropped_and_compared_as_pixels_are(seed):
    first, second = np.random.default_rng(seed).random((2, 9, 7)) < 0.6
    np.testing.assert_array_equal(union_of([edges_of(first), edges_of(second)]), edges_of(first | second))
    parts = [cropped(edges_of(mask), 9, np.array([1, 2, 6, 8])) for mask in (first, second)]
    assert iou_of(*parts) == (first & second)[2:8, 1:6].sum() / (first | second)[2:8, 1:6].sum()
