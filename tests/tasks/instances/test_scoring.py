import json
import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detfit
from detfit.commands import evaluate, request_for
from detfit.datasets.masks import rle_pixels
from detfit.errors import UserError
from detfit.inference.detect import as_arrays
from detfit.loading.augment import TransformParams
from detfit.loading.batches import InferenceBatches
from detfit.loading.samples import SampleReader
from detfit.structures.batches import Instances
from detfit.structures.geometry import Resize
from detfit.tasks.instances.evaluation import score_split
from detfit.tasks.instances.metrics.scoring import METRIC_NAMES
from detfit.tasks.instances.rows import detection_rows, mask_rle
from tests.helpers import coco, load, write_text

engines = pytest.mark.parametrize("engine", ["hotcoco", "pycocotools"])


def score_files(annotations, predictions, *overrides):
    return evaluate.run(request_for("eval", [f"annotations={annotations}", f"predictions={predictions}", *overrides]))


def score_records(folder, content, results, engine="hotcoco"):
    files = (
        write_text(folder / name, json.dumps(value), "utf-8-sig")
        for name, value in (("gt.json", content), ("dt.json", results))
    )
    return score_files(*files, f"val.engine={engine}")


@pytest.mark.slow
@engines
@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_the_coco_apis_published_metrics(real_data, kind, engine):
    folder = real_data / "cocoapi_reference"
    annotations, results = (
        folder / "gt/instances_val2014_100.json",
        folder / f"results/instances_val2014_fake{kind}100_results.json",
    )
    published = (folder / "results/val2014_fake_eval_res.txt").read_text().split(f"type={kind}")[1]
    metrics = score_files(annotations, results, f"val.engine={engine}")
    ours = [metrics[f"{kind}_{name}"] for name in METRIC_NAMES]
    assert [f"{value:.3f}" for value in ours] == re.findall(r"\] = (\S+)", published)[:12]

    truth = COCO(annotations)
    oracle = COCOeval(truth, truth.loadRes(str(results)), kind)
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert ours == pytest.approx(list(oracle.stats), abs=1e-12)


@pytest.mark.parametrize("rule", ["longest", "shortest", "stretch"])
def test_the_truth_scores_1_after_the_real_resize_pad_and_decode(shapes, rule):
    dataset, resize, predictions = load(shapes), Resize(rule, 333), []
    split = dataset.splits["val"]
    reader = SampleReader(split, True, masks=True)
    batches = InferenceBatches([split.size(p) for p in range(len(split))], reader.image, resize, batch_size=3)
    for batch in (batch for number in range(len(batches)) for batch in batches[number].batches):
        for position, size in zip(batch.positions, batch.sizes, strict=True):
            target = reader.target(position, TransformParams.plain(split.size(position), resize)).instances()
            found = Instances(target.boxes, target.labels, target.masks.float(), torch.ones(len(target)))
            predictions += detection_rows(as_arrays(found), position, size, split.size(position))
    metrics = score_split(dataset, "val", predictions, list(range(9)), ("bbox", "segm"), "hotcoco").as_json()
    assert (metrics["bbox_ap"], metrics["segm_ap"]) == pytest.approx((1, 1))


@engines
def test_perfect_predictions_score_1_where_pycocotools_alone_goes_wrong(tmp_path, engine):
    """Annotation id 0, duplicate ids, string ids, no area or iscrowd, a BOM, and 150 objects in an image."""
    boxes = [[6 * (n % 15), 7 * (n // 15), 5, 5] for n in range(150)]
    annotations = [{"id": 0, "image_id": "a", "bbox": box, "area": None, "iscrowd": None} for box in boxes]
    content = coco([*annotations, {"id": 0, "image_id": "2"}], [{"id": "a"}, {}])
    results = [{"image_id": "a", "category_id": "1", "bbox": box, "score": 0.9} for box in boxes]
    results.append({"image_id": 2, "category_id": 1, "bbox": [10, 20, 30, 40], "score": 0.9})
    metrics = score_records(tmp_path, content, results, engine)
    assert (metrics["bbox_ap"], metrics["bbox_ar100"], metrics["max_detections"]) == pytest.approx((1, 1, 200))
    assert (metrics["bbox_ap_by_class"], metrics["bbox_ap_large"]) == ({"cat": pytest.approx(1)}, None)


@engines
def test_no_detections_score_0(tmp_path, engine):
    metrics = score_records(tmp_path, coco([{"segmentation": [[10, 20, 40, 20, 40, 60]]}]), [], engine)
    assert (metrics["bbox_ap"], metrics["segm_ap"]) == (0, 0)


@engines
def test_a_false_alarm_on_an_empty_image_counts_and_one_in_a_crowd_does_not(tmp_path, engine):
    content = coco([{}, {"image_id": 3, "iscrowd": 1}], [{}, {}, {}])
    hit, on_empty, in_crowd = (
        {"image_id": n, "category_id": 1, "bbox": [10, 20, 30, 40], "score": n / 9} for n in (1, 2, 3)
    )
    assert score_records(tmp_path, content, [hit, in_crowd], engine)["bbox_ap"] == pytest.approx(1)
    assert score_records(tmp_path, content, [hit, on_empty], engine)["bbox_ap"] == pytest.approx(0.5)


@engines
def test_an_object_without_a_mask_is_left_out_of_mask_ap(tmp_path, engine):
    polygon = [[10, 20, 40, 20, 40, 60, 10, 60]]
    content = coco([{"segmentation": polygon}, {"bbox": [60, 10, 20, 20]}])
    metrics = score_records(
        tmp_path, content, [{"image_id": 1, "category_id": 1, "segmentation": polygon, "score": 1}], engine
    )
    assert (metrics["segm_ap"], metrics["bbox_ar100"]) == pytest.approx((1, 0.5))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"image_id": 9}, "image_id 9 is not in the annotations"),
        ({"score": float("nan")}, "finite score"),
        ({"bbox": None}, "a bbox or a segmentation"),
        ({"segmentation": {"size": [8, 8], "counts": [64]}}, "not 100x80"),
    ],
)
def test_bad_results_are_refused_by_record(tmp_path, change, complaint):
    with pytest.raises(UserError, match=f"result 0: .*{complaint}"):
        score_records(tmp_path, coco(), [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 1} | change])


@pytest.mark.parametrize(
    "region", [(0, 0, 50, 40), (10, 5, 38, 33), (-14, -10, 70, 46), (20, 0, 27, 40), (60, 60, 80, 80)]
)
@pytest.mark.parametrize("fill", ["noise", "full", "empty"])
def test_masks_are_encoded_as_if_pasted_at_full_size(region, fill):
    values = {"noise": np.random.default_rng(0).random((7, 7)), "full": np.ones((7, 7)), "empty": np.zeros((7, 7))}[
        fill
    ]
    x1, y1, x2, y2 = region
    stretched = torch.nn.functional.interpolate(torch.tensor(values)[None, None], (y2 - y1, x2 - x1), mode="bilinear")
    canvas = np.zeros((200, 200), np.uint8)
    canvas[50 + y1 : 50 + y2, 50 + x1 : 50 + x2] = stretched[0, 0].numpy() > 0.5
    expected = canvas[50:90, 50:100]
    rle = mask_rle(values.astype(np.float32), np.array(region, float), (40, 50))
    np.testing.assert_array_equal(rle_pixels(rle), expected)
    assert rle["counts"] == coco_mask.encode(np.asfortranarray(expected))["counts"].decode()


def test_a_baseline_can_be_a_signed_url(tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (tmp_path / "truth.json").write_text(json.dumps(coco([{}, {"image_id": 2}], [{}, {}])))
    results = [{"image_id": number, "category_id": 1, "bbox": [10, 20, 30, 40], "score": 0.9} for number in (1, 2)]
    (tmp_path / "results.json").write_text(json.dumps(results))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/results.json?sig=hunter2"
        try:
            metrics = detfit.evaluate(annotations="truth.json", predictions="results.json", baseline=url, run_dir="out")
        finally:
            server.shutdown()
    assert metrics["baseline"]["bbox_ap"]["baseline"] == pytest.approx(1)
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "out").rglob("*.*"))
