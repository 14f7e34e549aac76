import numpy as np
import pytest

from detfit.config.schema import Tiles
from detfit.images.views import views_of
from detfit.structures.detections import Detections
from detfit.tasks.merging import RowCollector
from detfit.tasks.semantic.predictions import label_map_of
from tests.tasks.semantic.scenes import IGNORED, scene


def merged(size, tiles, probabilities_of):
    """`probabilities_of` gives (C, h, w) for a view's region."""
    collector, done = RowCollector("semantic", 0.25), {}
    for view in views_of(0, size, tiles and Tiles(size=tiles, overlap=0.25, whole_image=0)):
        x1, y1, x2, y2 = view.region
        masks = probabilities_of(*view.region).astype(np.float32)
        found = Detections(np.zeros((len(masks), 4)), np.arange(len(masks)), np.ones(len(masks)), masks)
        done |= collector.add([(view, found, (y2 - y1, x2 - x1))])
    return label_map_of(done[0], size).pixels(np.array([0, 1, 2, -1])), done[0]


@pytest.mark.parametrize("tiles", [None, 128])
def test_views_that_agree_give_their_picture_back(tiles):
    labels = scene(0, (333, 301))[1] % IGNORED
    found, rows = merged(labels.shape, tiles, lambda x1, y1, x2, y2: np.eye(3)[:, labels[y1:y2, x1:x2]])
    assert np.array_equal(found, labels) and [row["score"] for row in rows] == pytest.approx([1, 1, 1])


def test_a_tile_that_is_wrong_near_its_inner_edges_leaves_no_seam():
    def probabilities(x1, y1, x2, y2):
        rows, columns = np.ogrid[y1:y2, x1:x2]
        wrong = ((columns < x1 + 8) & (x1 > 0)) | ((columns >= x2 - 8) & (x2 < 400)) | (rows < 0)
        return np.stack([0.8 * ~wrong, 0.2 + 0.8 * wrong])

    assert not merged((100, 400), 128, probabilities)[0].any()


def test_padding_is_cut_off_before_the_probabilities_are_stretched():
    left = np.tile(np.arange(32) < 10, (16, 1))  # cells of two pixels, over 64 x 32 of which 40 x 30 are the image
    masks, regions = np.stack([left, ~left]).astype(np.float32), np.array([[0, 0, 64, 32]] * 2)
    (view,) = views_of(0, (300, 400), None)
    found = Detections(regions, np.arange(2), np.ones(2), masks, regions)
    rows = RowCollector("semantic", 0.25).add([(view, found, (30, 40))])[0]
    assert [row["bbox"] for row in rows] == [[0, 0, 200, 300], [200, 0, 200, 300]]
