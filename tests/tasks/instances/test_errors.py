import pytest

from detfit.tasks.instances.metrics.errors import NOTHING, find_errors


def row(x, label=0, **more):
    return {"image_id": 0, "category_id": label, "bbox": [x, 0, 10, 10], "iscrowd": 0} | more


def test_the_best_f1_threshold_and_the_confusion_there():
    truth = [row(0), row(20), row(40, label=1), row(60), row(80, iscrowd=1)]
    found = [
        row(0, score=0.9),
        row(80, score=0.8),  # in a crowd: neither right nor wrong
        row(40, score=0.7),  # the wrong class
        row(20, score=0.6),
        row(1, score=0.5),  # a second box on the first object
        row(200, score=0.4),
    ]
    errors = find_errors(truth, found, [0, 1])
    assert (errors.threshold, errors.precision, errors.recall, errors.f1) == pytest.approx((0.6, 2 / 3, 0.5, 4 / 7))
    assert errors.confusion == {(0, 0): 2, (1, 0): 1, (0, NOTHING): 1}
    assert errors.by_image == {0: (2, 1), 1: (0, 0)}


def test_equal_scores_stay_together_and_no_hit_gives_no_threshold():
    assert find_errors([row(0)], [row(0, score=0.5), row(50, score=0.5)], [0]).precision == 0.5
    errors = find_errors([row(0)], [row(50, score=0.5)], [0])
    assert (errors.threshold, errors.f1, errors.by_image) == (None, 0, {0: (1, 0)})
