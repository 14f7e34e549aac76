import json
from pathlib import Path

import numpy as np
import pytest

import detfit
from detfit.tasks.evaluation import draw_counts, interval
from detfit.tasks.instances.metrics import resampling
from detfit.tasks.instances.metrics.scoring import Truth, score
from harness import run
from tests.helpers import coco, write_text


def boxes(random, images, quality):
    """Two common classes and a rare one, with crowds, misses, false alarms and empty images."""
    truth, found = [], []
    for image in range(images):
        for number in range(random.integers(5)):
            box, label = [30.0 * number, 5, 20, 20], int(random.choice(3, p=[0.6, 0.35, 0.05]))
            row = {"image_id": image, "category_id": label}
            truth.append(row | {"bbox": box, "area": 400, "iscrowd": int(random.random() < 0.1)})
            for _ in range(random.integers(3)):
                found.append(
                    row | {"bbox": (box + random.normal(0, 1 / quality, 4)).tolist(), "score": random.random()}
                )
    return Truth(["a", "b", "rare"], [(100, 200)] * images, truth, 100), found


@pytest.mark.parametrize("values_at_once", [2**22, 100])
def test_a_resample_has_the_ap_that_pycocotools_gives_for_copies_of_its_images(values_at_once, monkeypatch):
    monkeypatch.setattr(resampling, "_VALUES_AT_ONCE", values_at_once)
    truth, found = boxes(np.random.default_rng(0), 14, quality=0.7)
    images = list(range(1, 14))
    counts = np.vstack([np.ones(13), draw_counts(13)[:6]])
    for own, ap in zip(counts, resampling.resampled_ap(truth, found, "bbox", images, counts), strict=True):
        drawn = np.repeat(images, own.astype(int))
        rows, copies = (
            [row | {"image_id": copy} for copy, image in enumerate(drawn) for row in given if row["image_id"] == image]
            for given in (truth.rows, found)
        )
        expected = score(Truth(truth.classes, truth.sizes, rows, 100), copies, "bbox", range(13), "pycocotools")
        assert 0.1 < ap == pytest.approx(expected.metrics["ap"], abs=1e-6)


def test_the_interval_narrows_with_the_root_of_the_images():
    def width(images):
        truth, found = boxes(np.random.default_rng(images), images, quality=0.7)
        values = resampling.resampled_ap(truth, found, "bbox", range(images), draw_counts(images))
        low, high = interval(values)
        assert low < score(truth, found, "bbox", range(images), "hotcoco").metrics["ap"] < high
        return high - low

    assert 2 < width(60) / width(540) < 4.5


def test_without_truth_there_is_no_interval_and_without_detections_it_is_zero():
    truth, found = boxes(np.random.default_rng(0), 8, quality=1)
    counts, empty = draw_counts(8), Truth(truth.classes, truth.sizes, [], 100)
    assert interval(resampling.resampled_ap(empty, found, "bbox", range(8), counts)) is None
    assert interval(resampling.resampled_ap(truth, [], "bbox", range(8), counts)) == (0, 0)


def results_file(name, shifts):
    """One detection for each image's object, moved to the right by so many pixels."""
    rows = [
        {"image_id": image, "category_id": 1, "bbox": [10 + shift, 20, 30, 40], "score": 1 - image / 100}
        for image, shift in enumerate(shifts, 1)
    ]
    return write_text(Path(name), json.dumps(rows))


@pytest.mark.parametrize(
    ("shifts", "words"),
    [([0, 8] * 6, "within"), ([8, 0] * 6, "within"), ([2, 10] * 6, "more than")],
    ids=["the same", "as good, on other images", "a little worse on every image"],
)
def test_eval_says_whether_a_difference_is_more_than_luck(shifts, words, capsys):
    write_text(Path("gt.json"), json.dumps(coco([{"image_id": n + 1} for n in range(12)], [{}] * 12)))
    files = f"predictions={results_file('a.json', [0, 8] * 6)}", f"baseline={results_file('b.JSON', shifts)}"
    metrics = detfit.evaluate("annotations=gt.json", *files, run_dir="out")
    found, (low, high) = metrics["baseline"]["bbox_ap"], metrics["bbox_ap_interval"]
    assert low < metrics["bbox_ap"] < high and found["beyond_luck"] == (words == "more than")
    assert found["baseline"] + found["difference"] == pytest.approx(metrics["bbox_ap"])
    page = Path("out/report.html").read_text()
    assert f"{words} the luck" in capsys.readouterr().out and f"{words} the luck" in page
    assert f"between {low:.3f} and {high:.3f}" in page


def test_one_image_gives_no_interval_and_no_verdict(capsys):
    write_text(Path("gt.json"), json.dumps(coco()))
    files = ("annotations=gt.json", f"predictions={results_file('a.json', [0])}")
    metrics = detfit.evaluate(*files, f"baseline={results_file('b.json', [9])}")
    assert (metrics["bbox_ap_interval"], metrics["baseline"]) == (None, {})
    assert "too few images" in capsys.readouterr().out
    with pytest.raises(detfit.UserError, match="has to be a results file"):
        detfit.evaluate(*files, "baseline=runs/first")


def test_a_checkpoint_is_compared_with_another_and_with_its_own_results(trained, unbroken):
    run("eval", f"checkpoint={trained}", f"baseline={unbroken}", "trainer.devices=2", "run_dir=first")
    run("eval", f"checkpoint={trained}", "baseline=first/predictions.json", "run_dir=second")
    other, itself = (json.loads(Path(name, "metrics.json").read_text())["baseline"] for name in ("first", "second"))
    assert other["segm_ap"]["difference"] > 0.05 and other["segm_ap"]["beyond_luck"]
    assert [found["interval"] for found in itself.values()] == [[0, 0], [0, 0]]
