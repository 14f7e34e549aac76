import numpy as np
import pytest

from detfit.datasets.masks import polygon_rle
from detfit.tasks.instances.metrics.verdicts import judge


def thing(box, label=0, crowd=0):
    return {"bbox": box, "category_id": label, "iscrowd": crowd}


def found(box, label=0, **more):
    return {"bbox": box, "category_id": label, "score": 0.9, **more}


def kinds(truth, detections, masks=None):
    return [(own.kind, own.object, own.is_hit) for own in judge(truth, detections, masks or [None] * len(truth))]


BOX, SHIFTED, FAR = [0, 0, 10, 10], [6, 0, 10, 10], [50, 50, 10, 10]


@pytest.mark.parametrize(
    ("truth", "detections", "expected"),
    [
        ([], [found(BOX)], [("false", None, False)]),
        ([thing(BOX)], [], []),
        ([thing(BOX)], [found(BOX), found(BOX)], [("right", 0, True), ("false", None, False)]),
        ([thing(BOX)], [found(SHIFTED), found(BOX)], [("poor", 0, False), ("right", 0, True)]),
        ([thing(BOX)], [found(BOX), found(SHIFTED)], [("right", 0, True), ("false", None, False)]),
        ([thing(FAR), thing(BOX)], [found(BOX, 1)], [("class", 1, False)]),
        ([thing(BOX)], [found(SHIFTED, 1)], [("false", None, False)]),
        ([thing([0, 0, 40, 40], crowd=1)], [found(BOX), found(FAR)], [("false", None, False)]),
    ],
)
def test_each_kind(truth, detections, expected):
    assert kinds(truth, detections) == expected


def test_a_good_box_with_a_poor_mask():
    whole, corner = (polygon_rle([part], (20, 20)) for part in ([0, 0, 10, 0, 10, 10, 0, 10], [0, 0, 5, 0, 0, 5]))
    assert kinds([thing(BOX)], [found(BOX, segmentation=corner)], [whole]) == [("poor", 0, True)]
    assert kinds([thing(BOX)], [found(BOX, segmentation=whole)], [whole]) == [("right", 0, True)]
    assert kinds([thing(BOX)], [found(BOX, segmentation=corner)]) == [("right", 0, True)]


def test_a_verdict_does_not_depend_on_the_threshold():
    random = np.random.default_rng(0)
    boxes = np.hstack([random.uniform(0, 30, (60, 2)), random.uniform(10, 20, (60, 2))]).tolist()
    truth = [thing(box, number % 2) for number, box in enumerate(boxes[:15])]
    detections = [found(box, number % 2) for number, box in enumerate(boxes[15:])]
    everything = kinds(truth, detections)
    assert {kind for kind, _, _ in everything} == {"right", "false", "class", "poor"}
    assert all(kinds(truth, detections[:count]) == everything[:count] for count in range(45))
