import argparse

import pytest
import safetensors.torch
import timm
import torch

from detfit.errors import UserError
from detfit.models.build import ModelSpec, build_detector
from detfit.training.setup.origin import Origin
from harness import checkpoint
from tests.helpers import CLASSES, tiny_config, tiny_model


def started_from(path, classes=CLASSES, settings=()):
    initial = Origin.read(str(path)).weights(classes, None)
    return build_detector(tiny_config(*settings), ModelSpec(classes, [], 100), initial).state_dict()


@pytest.mark.parametrize("prefix", ["", "module.", "model.", "_orig_mod.", "module.model._orig_mod."])
@pytest.mark.parametrize("form", ["bare.pth", "lightning.ckpt", "weights.safetensors"])
def test_any_form_with_any_prefix(tmp_path, messages, form, prefix):
    source = tiny_model("seed=5").state_dict()
    weights = {prefix + name: tensor.contiguous() for name, tensor in source.items()}
    if form.endswith("safetensors"):
        safetensors.torch.save_file(weights, tmp_path / form)
    else:
        torch.save({"state_dict": weights, "epoch": 3} if "lightning" in form else weights, tmp_path / form)
    messages.clear()
    torch.testing.assert_close(started_from(form), source, rtol=0, atol=0)
    assert f"loaded {len(source)} of {len(source)} tensors" in messages[0]


def test_what_was_not_loaded_is_reported(tmp_path, messages):
    torch.save(tiny_model(classes=["one"]).state_dict() | {"extra": torch.ones(1)}, tmp_path / "w.pth")
    messages.clear()
    started_from("w.pth")
    _, not_loaded, not_used = messages[0].splitlines()
    assert "roi_heads.box_predictor.cls_score.weight" in not_loaded
    assert "extra" in not_used


def test_a_detfit_checkpoint_gives_its_ema_and_its_classes_by_name(trained, messages):
    ema = checkpoint(trained)["ema"]
    weights = started_from(trained / "checkpoints/last.ckpt", ["Triangle", "cat"])
    assert torch.equal(weights["rpn.head.cls_logits.weight"], ema["rpn.head.cls_logits.weight"])
    for name, rows in (
        ("box_predictor.cls_score", 1),
        ("box_predictor.bbox_pred", 4),
        ("mask_predictor.mask_fcn_logits", 1),
    ):
        new, old = weights[f"roi_heads.{name}.weight"].split(rows), ema[f"roi_heads.{name}.weight"].split(rows)
        assert torch.equal(new[0], old[0]) and torch.equal(new[1], old[3])
        assert not any(torch.equal(new[2], known) for known in old)
    assert "classes carried over by name: Triangle\n" in messages[0] + "\n"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ({"fc.weight": torch.ones(2), "rpn.head.cls_logits.bias": torch.ones(3)}, "matches almost nothing"),
        ({"args": argparse.Namespace()}, r"Python objects \(argparse.Namespace\)"),
        ([1, 2], "holds no state dict"),
    ],
)
def test_a_useless_or_unsafe_file_is_refused(tmp_path, content, complaint):
    torch.save(content, tmp_path / "w.pth")
    with pytest.raises(UserError, match=complaint):
        started_from("w.pth")


@pytest.mark.parametrize(
    ("before", "after", "same_pyramid"),
    [("resnet18", "resnet26", False), ("resnet18", "resnet10t", True), ("resnet34", "resnet18", True)],
    ids=["other shapes", "other names", "a deeper network with the same shapes"],
)
def test_another_backbone_starts_from_its_own_weights(tmp_path, before, after, same_pyramid):
    old = tiny_model("seed=5", f"backbone.name={before}").state_dict()
    torch.save(old, tmp_path / "old.pth")
    published = timm.create_model(after).state_dict()
    torch.save({name: tensor + 1 for name, tensor in published.items()}, tmp_path / "backbone.pth")
    settings = f"backbone.name={after}", "backbone.weights=backbone.pth"
    own, weights = tiny_model(*settings).state_dict(), started_from("old.pth", settings=settings)
    assert torch.equal(weights["backbone.body.layer1.0.bn1.running_var"], published["layer1.0.bn1.running_var"] + 1)
    for name, tensor in weights.items():
        is_new = name.startswith("backbone.") or (name.startswith("fpn.") and not same_pyramid)
        assert torch.equal(tensor, (own if is_new else old)[name]), name


def test_a_head_of_another_depth_is_not_loaded_in_part(tmp_path):
    torch.save(old := tiny_model("seed=5", "model.box_layers=[32,32]").state_dict(), tmp_path / "old.pth")
    fresh = tiny_model().state_dict()
    for name, tensor in started_from("old.pth").items():
        assert torch.equal(tensor, (fresh if name.startswith("roi_heads.box_head.") else old)[name]), name
