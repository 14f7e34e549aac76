"""The plan for a whole detector, and the detector that each size starts from."""

import json

import pytest

from detfit.config.compose import compose
from detfit.config.inherit import inherit
from detfit.errors import UserError
from detfit.models.build import pretrained_weights
from detfit.training.setup.new_run import plan_run
from tests import tiny_hub
from tests.planning.test_rules import made_up, planned, request

HUB_NAMES = {
    "detr": "facebook/detr-resnet-50",
    "dfine": "ustc-community/dfine-small-obj2coco",
    "rf_detr": "Roboflow/rf-detr-medium",
    "rf_detr_seg": "Roboflow/rf-detr-seg-medium",
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Tiny models under the published names, where a download's error says to put them."""
    folder = tmp_path_factory.mktemp("hub")
    for option, name in HUB_NAMES.items():
        tiny_hub.save(option, folder / name)
    return folder


@pytest.fixture(autouse=True)
def _beside_the_models(hub, _own_folder, monkeypatch):
    monkeypatch.chdir(hub)


@pytest.mark.parametrize(
    ("data", "settings", "model", "says"),
    [
        ({}, ["size=medium"], "mask_rcnn_r50_coco", ""),
        ({"masks": False}, ["size=medium"], "faster_rcnn_r50_coco", "trains boxes only"),
        ({}, ["size=medium", "backbone.freeze=3", "model.rois_per_image=64"], "mask_rcnn_r50_coco", ""),
        ({}, ["size=large"], "rf_detr_seg", ""),
        ({"masks": False}, ["size=large"], "rf_detr", ""),
        ({}, ["size=large", "model.masks=false"], "rf_detr", ""),
        ({"each": 250}, ["size=large"], "mask_rcnn_r50_coco", "200 queries, and an image has 250 objects"),
        ({}, ["size=large", "exact=true"], "mask_rcnn_r50_coco", "cannot be exact"),
        ({}, ["size=large", "model.weights=coco.pth"], "mask_rcnn_r50_coco", "has no model.weights"),
    ],
)
def test_a_size_starts_from_the_detector_that_suits(data, settings, model, says):
    plan = planned(made_up(**data), *settings)
    assert plan.values["model"] == model and says in plan.choices[0].reason and plan.config.val.at_start
    assert planned(made_up(**data), f"model={model}", *settings).config == plan.config


@pytest.mark.parametrize("setting", ["backbone=auto", "backbone.pretrained=false", "model.fpn_channels=128"])
def test_a_network_that_the_user_shapes_gets_the_backbone_of_its_size(setting):
    config = planned(made_up(), "size=medium", setting).config
    assert config.backbone.name.startswith("convnext") and not config.model.coco and not config.val.at_start


def test_a_backbone_in_the_users_experiment_stays(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults: [coco_seg, _self_]\nbackbone: {name: resnet34}\n"
    (tmp_path / "experiment/mine.yaml").write_text(text)
    assert plan_run(compose(["+experiment=mine"], tmp_path), made_up(), on_gpu=True).config.backbone.name == "resnet34"


@pytest.mark.parametrize(
    ("model", "name", "lr", "backbone_lr_scale", "layer_decay", "clip_norm", "ema"),
    [
        ("detr", "adamw", 5e-5, 0.1, 1, 0.1, 0.998),
        ("dfine", "adamw", 5e-5, 0.5, 1, 0.1, 0.9999),
        ("rf_detr", "adamw", 1e-4, 1.5, 0.8, 0.1, 0.993),
        ("torchvision", "sgd", 5e-3, 1, 1, 5, 0.998),
        ("mask_rcnn_r50_coco", "sgd", 5e-3, 1, 1, 5, 0.998),
    ],
)
def test_each_family_has_its_publishers_recipe(model, name, lr, backbone_lr_scale, layer_decay, clip_norm, ema):
    config = planned(made_up(), f"model={model}").config
    optim = config.optim
    assert (config.batch_size, optim.name, optim.lr, optim.backbone_lr_scale) == (4, name, lr, backbone_lr_scale)
    assert (optim.layer_decay, optim.clip_norm, config.ema.decay) == (layer_decay, clip_norm, ema)


def test_another_kind_of_optimiser_gets_rates_of_its_own():
    adam = planned(made_up(), "model=torchvision", "optim.name=adam").config.optim
    sgd = planned(made_up(), "model=detr", "optim.name=sgd").config.optim
    assert (adam.lr, sgd.lr, sgd.clip_norm) == (1e-4, 5e-3, 5)
    fixed = planned(made_up(), experiment="coco_seg_r50").config.optim
    assert (fixed.name, fixed.lr) == ("adamw", 1e-4)


def test_a_detector_keeps_its_own_size_unless_the_objects_are_tiny_or_the_images_small():
    def size(**data):
        return planned(made_up(**data), "size=medium").config.image_size

    assert size() == size(side=2000, objects=(100, 600)) == 800
    assert size(side=2000, objects=(24, 60)) > 800 and size(side=256) == 384


def test_crowded_images_get_more_queries():
    def plan_for(objects, *settings):
        return planned(made_up(each=objects), "tiles.size=null", *settings)

    assert [plan_for(objects, "model=detr").config.model.queries for objects in (8, 90)] == [None, 200]
    plan = plan_for(90, "model=rf_detr", "image_size=64")  # it picks them among the image's patches
    assert plan.config.model.queries == 25 and "to find them all" in json.dumps(plan.choices)


def test_a_repeated_command_asks_a_resume_for_no_other_network(messages):
    config = planned(made_up(), "size=large").config
    typed = ["experiment", "size", "experiment=coco_seg"]
    assert inherit(request("+experiment=coco_seg", "size=large"), config.plain(), typed, "train") == config
    assert messages == []


def test_weights_that_cannot_be_fetched_are_named_with_their_place(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", refuse)
    with pytest.raises(UserError, match=rf"model\.safetensors .* to {tmp_path}/Roboflow/rf-detr-seg-medium"):
        planned(made_up(), "size=large")
    monkeypatch.setattr("torchvision.models.WeightsEnum.get_state_dict", refuse)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(UserError, match=rf"copy https://\S+ to {tmp_path}/hub/checkpoints/maskrcnn_resnet50_fpn_v2"):
        pretrained_weights(planned(made_up(), "size=medium").config, None)
