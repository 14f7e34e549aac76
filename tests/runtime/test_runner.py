"""Caps, thresholds and the answers, with a network that knows where the objects are."""

import csv
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from detfit.errors import UserError
from detfit.images.scaling import AS_VIEWED
from detfit.runtime.predictor import Predictor
from detfit.runtime.runner import Pass, Runner, rising_caps
from detfit.structures.detections import Detections
from detfit.structures.rle import rle_of
from detfit.structures.run_lengths import edges_of
from detfit.structures.thresholds import Thresholds
from detfit.tasks.card import ModelCard, Tiles
from detfit.tasks.instances.metrics.errors import find_errors
from detfit.tasks.instances.task import InstanceTask
from detfit.tasks.task import PredictedImage

CARD = ModelCard("instances", ["=cat", "total"], [3, 7], True, Thresholds(0.5), Tiles(), True, AS_VIEWED)


class Grid(Runner):
    """Finds `objects` squares of 6 pixels, of the two classes in turn, and with scores that fall from 0.9 to 0.6."""

    def __init__(self, objects, capacity=lambda most: most, **card):
        super().__init__(replace(CARD, **card), rising_caps(100, capacity))
        self.objects, self.asked = objects, []

    def passes(self, views, images, most, least_score):
        self.asked.append(most)
        numbers = np.arange(min(most, self.objects))
        boxes = np.tile(10.0 * np.column_stack(np.divmod(numbers, 20)), 2) + np.array([0, 0, 6, 6])
        scores = np.linspace(0.9, 0.6, self.objects, dtype=np.float32)[numbers]
        found = Detections(boxes, numbers % 2, scores, np.ones((len(numbers), 4, 4)), boxes)
        return (Pass(view, found, view.sides) for view in views)


def predict(runner, size=(200, 200), **arguments):
    return Predictor(runner).predict(Image.new("RGB", size), **arguments)[0]


@pytest.mark.parametrize(("objects", "asked"), [(0, [100]), (99, [100]), (100, [100, 400]), (401, [100, 400, 1600])])
def test_the_caps_rise_until_all_objects_are_found(objects, asked, messages):
    found = predict(runner := Grid(objects))
    assert (len(found), runner.asked, found.capped, messages) == (objects, asked, False, [])


def test_a_model_that_can_go_no_further_names_the_image(messages):
    Image.new("RGB", (200, 200)).save("crowd.png")
    (found,) = Predictor(runner := Grid(330, lambda most: 50)).predict("crowd.png")
    assert (len(found), runner.asked, found.capped) == (100, [100], True) and "crowd.png may have more" in messages[0]


@pytest.mark.parametrize("most", [5, 150])
def test_a_cap_on_purpose_keeps_the_surest_and_says_nothing(most, messages):
    found = predict(Grid(330, max_detections=most))
    assert found.scores == pytest.approx(np.linspace(0.9, 0.6, 330)[:most]) and not found.capped and not messages


def test_each_class_has_its_threshold_until_one_is_given_for_all():
    model = Predictor(Grid(4, thresholds=Thresholds(0.75, {1: 0.55})))
    image = Image.new("RGB", (50, 50))
    assert model.predict(image)[0].scores == pytest.approx([0.9, 0.8, 0.6]) and model.class_thresholds == {
        "total": 0.55
    }
    assert len(model.predict(image, threshold=0.85)[0]) == 1
    model.threshold = 0.75
    assert len(model.predict(image)[0]) == 2 and model.class_thresholds == {}
    assert predict(Grid(4, wanted=frozenset([1]))).category_ids == [7, 7]
    with pytest.raises(UserError, match="takes no threshold"):
        predict(Grid(4, thresholds=None), threshold=0.3)


def test_only_a_class_with_enough_objects_gets_a_threshold():
    def rows(label, count, **more):
        return [{"image_id": 0, "category_id": label, "bbox": [10 * n, 0, 8, 8]} | more for n in range(count)]

    truth = rows(0, 30, iscrowd=0) + rows(1, 30, iscrowd=0) + rows(2, 29, iscrowd=0)
    found = rows(0, 30, score=0.9) + rows(0, 30, score=0.5) + rows(1, 30, score=0.3) + rows(2, 29, score=0.8)
    assert find_errors(truth, found, [0]).class_thresholds == pytest.approx({0: 0.7, 1: 0.15})


def test_masks_stay_compact_until_they_are_asked_for():
    pytest.importorskip("supervision")
    tracemalloc.start()
    found = predict(Grid(300), size=(2000, 2000))
    areas, last, converted = found.areas, found.mask(299), found.to_supervision()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30 * 2**20 and set(areas) == {36} and last.sum() == last[190:196, 140:146].sum() == 36
    np.testing.assert_array_equal(converted.mask[299], last)
    np.testing.assert_array_equal(converted.xyxy, found.boxes)
    assert list(converted["class_name"]) == found.names and converted.class_id[:2].tolist() == [0, 1]
    assert len(predict(Grid(0)).to_supervision()) == 0


def test_the_tables_measure_each_mask_and_count_every_image(tmp_path):
    canvas = Image.new("1", (90, 60))
    ImageDraw.Draw(canvas).polygon([(10, 0), (40, 0), (80, 59), (30, 59)], 1)  # some runs go on into the next column
    pixels = np.asarray(canvas)
    row = {"category_id": 0, "score": 0.9, "bbox": [10, 0, 71, 60], "segmentation": rle_of(edges_of(pixels), (60, 90))}
    images = [
        PredictedImage("=a.jpg", None, None, (60, 90), [row], ""),
        PredictedImage("b.mp4", 3, 0.12, (60, 90), [], ""),
        PredictedImage("c.jpg", None, None, None, None, "it is damaged"),
    ]
    assert InstanceTask(masks=True).write_predictions(tmp_path, images, CARD) == "1 detection"
    (header, line), counts = (
        list(csv.reader((tmp_path / name).read_text("utf-8-sig").splitlines()))
        for name in ("objects.csv", "counts.csv")
    )
    points = np.argwhere(pixels)[:, ::-1] + 0.5
    axes = 4 * np.sqrt(np.linalg.eigvalsh(np.cov(points.T, bias=True)))[::-1]
    assert line[:5] == ["'=a.jpg", "", "", "'=cat", "0.9"] and header[9] == "area"
    assert list(map(float, line[9:])) == pytest.approx([len(points), *points.mean(axis=0), *axes], abs=0.006)
    assert counts == [
        ["file", "frame", "seconds", "total", "'=cat", "total (class)", "note"],
        ["'=a.jpg", "", "", "1", "1", "0", ""],
        ["b.mp4", "3", "0.12", "0", "0", "0", ""],
        ["c.jpg", "", "", "", "", "", "it is damaged"],
    ]
