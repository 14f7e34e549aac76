import pytest
import torch

from detfit.models.synthetic import synthetic_batch
from detfit.structures import batches
from detfit.structures.geometry import Resize


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize(("most", "padded_to"), [(1, [2, 1, 5, 1, 1]), (2, [2, 5, 1]), (3, [5, 1])])
def test_parts_have_their_images_and_truth_and_draw_no_mask(masks, most, padded_to, monkeypatch):
    whole = synthetic_batch([2, 0, 5, 1, 0], Resize("longest", 64), 3, masks)
    with monkeypatch.context() as patched:
        patched.setattr(batches, "_drawn_masks", None)
        parts = whole.parts(most)
    assert [part.truth.labels.shape[1] for part in parts] == padded_to
    assert torch.equal(torch.cat([part.images for part in parts]), whole.images)
    for name in ("sizes", "seeds", "positions", "unlabelled"):
        assert [value for part in parts for value in getattr(part, name)] == getattr(whole, name)
    for found, expected in zip((target for part in parts for target in part.targets), whole.targets, strict=True):
        assert torch.equal(found.boxes, expected.boxes) and torch.equal(found.labels, expected.labels)
        assert torch.equal(found.masks, expected.masks) if masks else found.masks is None
