import numpy as np
import pytest
from PIL import Image

from detfit.report.drawing import Shape, draw


@pytest.mark.parametrize("blocks", [[], [np.s_[30:40, 50:70]], [np.s_[30:35, :9], np.s_[55:, 70:]]])
def test_a_mask_tints_its_own_pixels_and_no_others(blocks):
    mask = np.zeros((60, 80), np.uint8)
    for block in blocks:
        mask[block] = 1
    image, box = Image.new("RGB", (80, 60)), Shape((0, 0, 5, 5), label=0)
    plain, tinted = (np.asarray(draw(image, [shape], ["a"])) for shape in (box, box._replace(mask=mask)))
    assert np.array_equal((plain != tinted).any(axis=2), mask)
