"""Class masks that could be read in a wrong way without a sign."""

import numpy as np
import pytest

from detfit.errors import UserError
from tests.datasets.class_mask_sets import classes, load, scene, write_plain
from tests.helpers import write_text


def test_rare_indices_beside_much_void_are_classes(tmp_path):
    mask = np.zeros((256, 256), np.uint8)
    mask[:, :80], mask[100:118, 100:118], mask[200:218, 200:218] = 255, 1, 2
    assert classes(load(write_plain(tmp_path / "data", mask, mask))) == {0: "0", 1: "1", 2: "2"}


@pytest.mark.parametrize(("first", "is_noted"), [("cat", True), ("background", False)])
def test_a_list_that_may_lack_the_background_is_named(tmp_path, first, is_noted):
    write_text(write_plain(tmp_path / "data", scene(), scene()) / "classes.txt", f"{first}\ndog\nbird")
    assert ("first_class_is_0" in load(tmp_path / "data").problems.counts) == is_noted


def test_no_fold_validates_on_background_alone(tmp_path):
    root = write_plain(tmp_path / "data", *[scene()] * 3, *[scene(0, 0, 0)] * 9)
    with pytest.raises(UserError, match="3 groups, which is too few for 5 folds"):
        load(root, "data.folds=5", with_validation=True)
