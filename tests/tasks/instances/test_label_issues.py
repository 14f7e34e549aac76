import csv
import json
from pathlib import Path

import detfit
from detfit.tasks.instances.metrics.label_issues import find_label_issues
from tests.helpers import coco, write_text


def row(x, label=0, side=10, **more):
    return {"image_id": 0, "category_id": label, "bbox": [x, 0, side, side], "iscrowd": 0} | more


def test_only_sure_detections_that_no_label_accounts_for_are_issues():
    truth = [row(0), row(20), row(40), row(100, side=50), row(200, side=50, iscrowd=1)]
    found = [
        row(0, score=0.9),
        row(0, label=1, score=0.8),  # the model also agrees with this label
        wrong_class := row(20, label=1, score=0.7),
        row(20, label=2, score=0.6),  # the same object again
        row(45, score=0.9),  # a poor box
        row(110, score=0.9),  # a part of a labelled object
        on_another_object := row(130, label=1, score=0.6),
        row(210, label=1, score=0.9),  # in a crowd
        unlabelled := row(300, score=0.95),
        row(301, score=0.9),  # the same object again
        row(400, score=0.45),  # over the threshold, but not sure
        in_an_empty_image := row(0, score=0.65, image_id=1),
    ]
    assert find_label_issues(truth, found, 0.4) == [
        (unlabelled, None),
        (wrong_class, truth[1]),
        (in_an_empty_image, None),
        (on_another_object, None),
    ]
    assert find_label_issues(truth, found, 0.92) == [(unlabelled, None)]
    assert find_label_issues(truth, found, None) == []


def test_eval_lists_them_and_names_stay_text(tmp_path, messages):
    categories = [{"id": 1, "name": "=1+1"}, {"id": 2, "name": "<b>dog"}]
    content = coco([{}, {"bbox": [60, 0, 20, 20]}], [{"file_name": "@a.jpg"}], categories)
    write_text(tmp_path / "truth.json", json.dumps(content))
    results = [(1, [10, 20, 30, 40], 0.7), (2, [60, 0, 20, 20], 0.9), (1, [60, 50, 20, 20], 0.8)]
    rows = [{"image_id": 1, "category_id": own, "bbox": box, "score": score} for own, box, score in results]
    write_text(tmp_path / "found.json", json.dumps(rows))
    detfit.evaluate(annotations="truth.json", predictions="found.json", run_dir="out")
    assert list(csv.reader(Path("out/label_issues.csv").read_text("utf-8-sig").splitlines()))[1:] == [
        ["'@a.jpg", "1", "other class", "'=1+1", "<b>dog", "0.9", "60.0", "0.0", "20.0", "20.0"],
        ["'@a.jpg", "1", "no label", "", "'=1+1", "0.8", "60.0", "50.0", "20.0", "20.0"],
    ]
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;dog" in page.partition("Likely labelling mistakes")[2] and "<b>dog" not in page
    assert any("1 sure detections have no label, and 1 have one of another class" in line for line in messages)
