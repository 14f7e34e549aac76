import pytest
import safetensors.torch
import timm
import torch
from torch import nn

from detfit.errors import UserError
from detfit.models.backbones import check_backbone
from detfit.models.build import ModelSpec, rebuild_detector
from detfit.models.timm_backbones import timm_backbone
from tests.helpers import CLASSES, tiny_config, tiny_model
from tests.user_code.plugins import Convs


@pytest.mark.parametrize(
    "name", ["resnet50", "convnext_atto", "efficientnet_b0", "swin_tiny_patch4_window7_224", "regnety_002"]
)
def test_timm_pyramids_keep_the_contract_and_their_stages_cover_them(name):
    backbone = timm_backbone(name, pretrained=False, weights=None)
    check_backbone(backbone)
    assert backbone.strides == [4, 8, 16, 32]
    stages = [list(stage.parameters()) for stage in backbone.stages]
    assert len(stages) == 5 and all(stages)
    assert [id(p) for stage in stages for p in stage] == [id(p) for p in backbone.parameters()]


def test_a_broken_contract_is_told_what_it_declared_and_what_it_returned():
    with pytest.raises(UserError, match=r"channels=\[8, 12\].*\(1, 12, 16, 24\)\]\. It returned .*\(1, 10, 16, 24\)"):
        check_backbone(Convs(wrong=True))
    with pytest.raises(UserError, match="declares channels, strides, mean, std"):
        check_backbone(nn.Conv2d(3, 3, 1))


def norms(model):
    return {type(m).__name__ for m in model.backbone.modules() if "Norm" in type(m).__name__}


@pytest.mark.parametrize(("name", "replacement"), [("test_resnet", "GroupNorm"), ("test_efficientnet", "GroupNormAct")])
def test_untrained_batch_norm_becomes_group_norm(name, replacement):
    assert norms(tiny_model(f"backbone.name={name}")) == {replacement}


@pytest.mark.parametrize("file", ["w.safetensors", "w.pth"])
def test_pretrained_batch_norm_is_frozen_and_a_rebuild_finds_the_same_model(tmp_path, file):
    donor = timm.create_model("test_resnet")
    donor(torch.randn(4, 3, 64, 64))
    (safetensors.torch.save_file if "safe" in file else torch.save)(donor.state_dict(), tmp_path / file)
    model = tiny_model(f"backbone.weights={file}").train()
    norm = model.backbone.body.bn1
    assert torch.equal(norm.running_mean, donor.bn1.running_mean)
    assert not norm.training and not norm.weight.requires_grad

    (tmp_path / file).unlink()
    again = rebuild_detector(tiny_config(f"backbone.weights={file}"), ModelSpec(CLASSES, [], 100), model.state_dict())
    assert norms(again) == {"BatchNorm2d"}
    assert [(n, p.requires_grad) for n, p in again.named_parameters()] == [
        (n, p.requires_grad) for n, p in model.named_parameters()
    ]


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [("backbone.name=resnet1888", "Try resnet18"), ("backbone.weights=none.pth", "Cannot load")],
)
def test_a_wrong_backbone_is_an_error(setting, complaint):
    with pytest.raises(UserError, match=complaint):
        tiny_model(setting)
