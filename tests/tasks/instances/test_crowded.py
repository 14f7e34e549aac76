import tracemalloc

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detfit.tasks.evaluation import draw_counts
from detfit.tasks.instances.metrics import crowded, resampling
from detfit.tasks.instances.metrics.errors import find_errors
from detfit.tasks.instances.metrics.label_issues import find_label_issues
from detfit.tasks.instances.metrics.overlaps import find_overlaps
from detfit.tasks.instances.metrics.scoring import Truth, in_parts, score


def scene(count, side, images=3, masks=False):
    """Objects that overlap, crowd regions, objects without a mask, double detections, and scores that tie."""
    random, truth, found = np.random.default_rng(0), [], []

    def row(image, label, box):
        x, y, width, height = box = box.round(1).tolist()
        outline = [[x, y, x + width, y, x + width / 2, y + height]]
        return {"image_id": image, "category_id": label, "bbox": box} | ({"segmentation": outline} if masks else {})

    for image in range(images):
        for number in range(count):
            box, label = np.r_[random.uniform(0, side - 50, 2), random.uniform(10, 50, 2)], int(random.integers(2))
            is_crowd = number % 100 == 0
            truth.append(row(image, label, box * (1, 1, 3, 3) if is_crowd else box))
            truth[-1] |= {"area": box[2] * box[3], "iscrowd": int(is_crowd)}
            if masks and number % 9 == 0:
                truth[-1]["segmentation"] = None
            for _ in range(random.integers(3)):
                found.append(row(image, label, box + random.normal(0, 2, 4)) | {"score": round(random.random(), 1)})
                if masks:
                    found[-1]["segmentation"] = coco_mask.frPyObjects(found[-1]["segmentation"], side, side)[0]
                    found[-1]["segmentation"]["counts"] = found[-1]["segmentation"]["counts"].decode()
    return Truth(["a", "b"], [(side, side)] * images, truth, count * 2 // 5), found


@pytest.mark.parametrize("kind", ["bbox", "segm"])
@pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])
def test_an_image_in_parts_gives_the_numbers_of_the_whole(monkeypatch, kind, engine):
    truth, found = scene(120, 300, masks=kind == "segm")

    def numbers():
        resampled = resampling.resampled_ap(truth, found, kind, [0, 2], draw_counts(2))
        return score(truth, found, kind, [0, 2], engine), resampled

    whole, resampled = numbers()
    monkeypatch.setattr(crowded, "_MOST_PAIRS", 0)
    monkeypatch.setattr(crowded, "_ROWS_OF_A_PART", 8)
    monkeypatch.setattr(resampling, "_LONG_CURVE", 0)
    assert len(in_parts(truth, found, kind, [0, 2])[2]) > 20
    parts, resampled_parts = numbers()
    assert parts == whole and 0.05 < whole.metrics["ap"] < 0.9
    np.testing.assert_allclose(resampled_parts, resampled, atol=1e-6)


@pytest.mark.parametrize("count", [0, 20, 300])
def test_overlaps_are_those_of_pycocotools(count):
    boxes, others = np.random.default_rng(0).uniform(0, 60, (2, count, 4)).round(1)
    near = find_overlaps(boxes, others)
    for values, crowd in ((near.iou, 0), (near.inside, 1)):
        table = np.zeros((count, count))
        table[near.first, near.second] = values
        np.testing.assert_array_equal(table, np.reshape(coco_mask.iou(boxes, others, [crowd] * count), table.shape))


def test_five_thousand_objects_need_no_table_of_all_pairs():
    truth, found = scene(5000, 4000, images=1)
    parts, _, owners = in_parts(truth, found, "bbox", [0])
    assert np.bincount([row["image_id"] for row in parts.rows]).max() < 300 and set(owners.values()) == {0}
    tracemalloc.start()
    find_label_issues(truth.rows, found, find_errors(truth.rows, found, [0]).threshold)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # one such table has 200 MB
