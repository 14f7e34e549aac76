import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchmetrics.detection import MeanAveragePrecision

from detfit.lightning import CocoAP
from tests.lightning.ranks import on_ranks

# torchmetrics rounds its own to float32, which moves a recall of exactly 0.1 below that threshold.
THRESHOLDS = {"iou_thresholds": np.linspace(0.5, 0.95, 10).tolist(), "rec_thresholds": np.linspace(0, 1, 101).tolist()}


def images(count=12):
    """Rectangles with noisy detections. Some images have no objects or no detections, and many scores are tied."""
    torch.manual_seed(0)
    preds, target = [], []
    for number in range(count):
        corners = 60 * torch.rand(number % 5, 2)
        boxes = torch.cat([corners, corners + 8 + 110 * torch.rand(len(corners), 2)], dim=1)
        labels = torch.tensor([0, 3, 7])[torch.randint(3, (len(boxes),))]
        crowd = (torch.rand(len(boxes)) < 0.1).long()
        target.append({"boxes": boxes, "labels": labels, "iscrowd": crowd})
        found = torch.cat([boxes + 3 * torch.randn_like(boxes), boxes + 20, torch.tensor([[5.0, 5, 40, 40]])])
        kept = slice(0 if number % 7 == 3 else None)
        scores = torch.rand(len(found)).round(decimals=1)
        preds.append(
            {
                "boxes": found[kept],
                "labels": torch.cat([labels, labels, torch.tensor([3])])[kept],
                "scores": scores[kept],
            }
        )
    axis = torch.arange(200)
    for item in (*preds, *target):
        x1, y1, x2, y2 = item["boxes"].T[..., None, None]
        item["masks"] = (axis >= x1) & (axis < x2) & (axis[:, None] >= y1) & (axis[:, None] < y2)
    return preds, target


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"iou_type": ("bbox", "segm"), "class_metrics": True},
        {"average": "micro", "class_metrics": False},
        {"box_format": "cxcywh", "max_detection_thresholds": [2, 5, 100], "iou_thresholds": [0.3, 0.5]},
        {"extended_summary": True},
    ],
)
def test_it_gives_the_keys_and_values_of_torchmetrics(options):
    ours, theirs = (kind(**THRESHOLDS | options) for kind in (CocoAP, MeanAveragePrecision))
    for metric in (ours, theirs):
        metric.update(*images())
    found, expected = ours.compute(), theirs.compute()
    assert found.keys() == expected.keys() and max(v for k, v in expected.items() if k.endswith("map")) > 0.1
    if "ious" in expected:  # torchmetrics counts its images from 0 too
        found["ious"], expected["ious"] = ({k: v for k, v in r["ious"].items() if len(v)} for r in (found, expected))
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


def test_it_gives_the_values_of_pycocotools():
    preds, target = images()

    def rows(items):
        return [
            {
                "image_id": image,
                "category_id": int(label),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": (x2 - x1) * (y2 - y1),
            }
            | ({"score": float(item["scores"][n])} if "scores" in item else {"iscrowd": int(item["iscrowd"][n])})
            for image, item in enumerate(items)
            for n, (label, (x1, y1, x2, y2)) in enumerate(zip(item["labels"], item["boxes"].tolist(), strict=True))
        ]

    truth = COCO()
    truth.dataset = {"info": {}, "images": [{"id": n} for n in range(12)], "categories": [{"id": n} for n in (0, 3, 7)]}
    truth.dataset["annotations"] = [row | {"id": n} for n, row in enumerate(rows(target), 1)]
    truth.createIndex()
    oracle = COCOeval(truth, truth.loadRes(rows(preds)), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert [float(value) for value in list(CocoAP(**THRESHOLDS)(preds, target).values())[:12]] == pytest.approx(
        oracle.stats, abs=1e-6
    )


def score(positions):
    metric, (preds, target) = CocoAP(iou_type=("bbox", "segm"), class_metrics=True), images()
    empty = {"boxes": torch.tensor([]), "labels": torch.tensor([]), "masks": torch.tensor([])}
    for position in positions:
        metric.update([preds[position]], [target[position] if len(target[position]["labels"]) else empty])
    return metric.compute()


def score_own_part(store):
    rank = int(os.environ["SLURM_PROCID"])
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=3)
    return score([range(1), range(1, 12), []][rank])


def test_uneven_and_empty_ranks_give_the_result_of_one(tmp_path):
    results, _ = on_ranks(3, score_own_part, tmp_path / "store")
    torch.testing.assert_close(results, [score(range(12))] * 3, atol=0, rtol=0)


def test_no_data_probabilities_for_masks_and_a_small_state():
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert CocoAP(iou_type="segm").compute()["map"] == -1
    (preds, target), metric = images(), CocoAP(iou_type="segm")
    expected = CocoAP(iou_type="segm")(preds, target)
    metric.update([item | {"masks": 0.1 + 0.8 * item["masks"][:, None]} for item in preds], target)
    torch.testing.assert_close(metric.double().compute(), expected)
    assert len(pickle.dumps(metric.detection_mask)) < 40_000  # one dense mask


def test_false_masks_on_an_image_without_objects_count_and_so_do_more_than_100_detections():
    (_, true), metric = images(2), CocoAP(iou_type="segm", max_detection_thresholds=[1, 10, 300])
    perfect = true[1] | {"scores": torch.tensor([0.5]), "iscrowd": torch.tensor([0])}
    assert len(true[0]["labels"]) == 0
    assert float(metric([perfect | {"scores": torch.ones(1)}, perfect], [true[0], perfect])["map"]) == 0.5


@pytest.mark.filterwarnings("error")
def test_compute_prints_nothing(capfd):
    CocoAP(class_metrics=True, max_detection_thresholds=[1, 10, 300])(*images())
    assert capfd.readouterr() == ("", "")


def test_mistakes_are_named():
    preds, target = images()
    with pytest.raises(ValueError, match="to contain the `scores` key"):
        CocoAP().update(target, target)
    with pytest.raises(ValueError, match="have a different length"):
        CocoAP().update([preds[1] | {"scores": torch.ones(9)}], target[:1])
    with pytest.raises(ValueError, match="Expected argument `iou_type`"):
        CocoAP(iou_type="mask")
