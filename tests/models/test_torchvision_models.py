"""torchvision's own detectors, and live BatchNorm."""

import pytest
import torch
import torchvision

import detfit
from detfit.config.compose import compose
from detfit.models.build import InitialWeights, ModelSpec, build_detector
from detfit.models.detector import ClassRows
from detfit.models.pretrained import _carry_rows
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from harness import checkpoint, rows, run
from tests.helpers import CLASSES, tiny_model

SMALL = "ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"
NAMES = torchvision.models.list_models(torchvision.models.detection, exclude="keypoint*")


def built(name, *settings, classes=CLASSES):
    config = compose(["model=torchvision", f"model.name={name}", "model.pretrained=false", *settings]).config
    return build_detector(config, ModelSpec(classes, list(range(len(classes))), 20)), config


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [n if n in (*SMALL, "fcos_resnet50_fpn") else pytest.param(n, marks=pytest.mark.variant) for n in NAMES]
)
def test_each_model_keeps_the_contract(name):
    model, config = built(name)
    detfit.check_detector(model, len(CLASSES), config.model.masks, image_size=64)


@pytest.mark.slow
def test_with_the_same_weights_the_detections_are_torchvisions(tmp_path):
    name, sizes = "fcos_resnet50_fpn", {"min_size": 64, "max_size": 64}
    theirs = torchvision.models.get_model(name, weights_backbone=None, num_classes=4, score_thresh=0.05, **sizes)
    theirs.detections_per_img = 20
    for norm in (layer for layer in theirs.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.running_var.fill_(2)  # as after training
    torch.save(theirs.state_dict(), tmp_path / "fcos.pth")
    ours, _ = built(name, f"model.weights={tmp_path}/fcos.pth")
    batch = synthetic_batch([1], Resize("stretch", 64), 3, False)
    with torch.no_grad():
        (expected,), (found,) = theirs.eval()(list(batch.images / 255)), ours.eval().predict(batch)
    kept = expected["labels"] > 0
    assert kept.any() and found.labels.tolist() == (expected["labels"][kept] - 1).tolist()
    torch.testing.assert_close(found.boxes, expected["boxes"][kept], atol=1e-2, rtol=0)


def test_each_anchor_of_a_dense_head_keeps_the_rows_of_a_class():
    old = torch.arange(2 * 4.0)  # two anchors, each with the background and three classes
    carried = _carry_rows(torch.full((2 * 3,), -1.0), old, ClassRows(before=1, anchors=2), {0: 2})
    assert carried.tolist() == [0, 3, -1, 4, 7, -1]


@pytest.mark.variant
def test_retinanet_keeps_its_known_classes():
    name, head = "retinanet_resnet50_fpn", "model.head.classification_head.cls_logits.weight"
    model, config = built(name)
    old = model.state_dict()
    new = build_detector(config, ModelSpec(["triangle"], [0], 20), InitialWeights("old", old, CLASSES)).state_dict()
    assert torch.equal(new[head][1::2], old[head][3::4])


def test_an_unknown_name_lists_the_known():
    with pytest.raises(detfit.UserError, match=r"no detection model.*retinanet_resnet50_fpn"):
        built("retinanet")


def test_live_batch_norm_learns_its_statistics_says_what_it_costs_and_resumes(tiny, tmp_path):
    output = run(*tiny, "batch_norm=live", "val.loss=true", "trainer.devices=2", "stop_at_step=5", "run_dir=run").output
    assert "gives up the same result on any rank count" in output
    run("train", "resume=run")
    counts = {int(v) for k, v in checkpoint(tmp_path / "run")["state_dict"].items() if "num_batches_tracked" in k}
    assert counts == {8} and "val/loss" in rows(tmp_path / "run")[-1]  # a validation adds none
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in tiny_model().modules())


@pytest.mark.parametrize(
    ("most", "arguments", "proposals"),
    [(100, (), 150), (400, (), 800), (400, ("+model.arguments.rpn_post_nms_top_n_test=80",), 80)],
)
def test_the_proposals_follow_a_raised_cap_unless_they_are_given(most, arguments, proposals):
    config = compose(["model=torchvision", f"model.name={SMALL[1]}", "model.pretrained=false", *arguments]).config
    model = build_detector(config, ModelSpec(CLASSES, [0, 1, 2], most)).eval()
    assert (model.model.rpn.post_nms_top_n(), model.capacity(most)) == (proposals, proposals // 8)
