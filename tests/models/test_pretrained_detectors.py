"""Pretrained detectors give in detfit what they give in their own libraries."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from torchvision.models import detection
from torchvision.transforms.v2 import functional as F

from detfit.config.compose import compose
from detfit.errors import UserError
from detfit.loading.augment import TransformParams
from detfit.models.build import ModelSpec, build_detector, describe_network, pretrained_classes, resize_for
from detfit.models.synthetic import synthetic_batch
from detfit.models.timm_backbones import timm_backbone
from detfit.structures.batches import Batch, Sample
from detfit.structures.geometry import Resize
from detfit.training.setup.checks import check_settings
from detfit.training.setup.origin import Origin
from harness import checkpoint, run
from tests import tiny_hub
from tests.helpers import downloading

EXAMPLE = Path(__file__).parents[2] / "examples/own_backbone"


def pretrained(*settings, classes=None):
    config = compose(settings).config
    network = describe_network(config)
    spec = ModelSpec(classes or pretrained_classes(config, network), [], 100, 1.0, network)
    model = build_detector(config, spec).eval()
    return model, resize_for(config, spec, model.pad_multiple)


@torch.no_grad()
def predict(model, resize, image):
    view = TransformParams.plain(tuple(image.shape[1:]), resize)
    return model.predict(Batch.collate([Sample(view.image(F.to_pil_image(image)), 0)], resize.padded([view.size])))[
        0
    ], view.size


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "builder"),
    [("mask_rcnn_r50_coco", "maskrcnn"), pytest.param("faster_rcnn_r50_coco", "fasterrcnn", marks=pytest.mark.variant)],
)
def test_a_state_dict_from_torchvisions_builder_gives_the_same_detections(tmp_path, option, builder):
    torch.manual_seed(0)
    stock = getattr(detection, f"{builder}_resnet50_fpn_v2")(
        min_size=96, rpn_pre_nms_top_n_test=200, rpn_post_nms_top_n_test=200
    )
    image = synthetic_batch([2], Resize("longest", 128), 3, False).images[0]
    for name, module in stock.named_modules():
        module.momentum = 1.0  # so that one pass gives the BatchNorms real statistics
        if name.endswith("bn3"):  # as in a trained ResNet; at full strength, fifty random layers blow rounding up
            torch.nn.init.constant_(module.weight, 0.1)
    with torch.no_grad():
        stock.roi_heads.box_predictor.cls_score.weight *= 10
        stock.train()(
            [image / 255],
            [{"boxes": torch.tensor([[9.0, 9, 60, 60]]), "labels": torch.tensor([1]), "masks": image[:1] // 255}],
        )
        (expected,) = stock.eval()([image / 255])
    torch.save(stock.state_dict(), tmp_path / "coco.pth")
    model, resize = pretrained(f"model={option}", "model.weights=coco.pth", "image_size=96", "model.test_proposals=200")
    found, _ = predict(model, resize, image)
    assert len(found) == len(expected["boxes"]) > 10
    assert torch.equal(found.labels + 1, expected["labels"])
    torch.testing.assert_close(found.scores, expected["scores"], atol=2e-3, rtol=0)
    torch.testing.assert_close(found.boxes, expected["boxes"], atol=0.05, rtol=0)
    if "masks" in expected:
        pasted = detection.roi_heads.paste_masks_in_image(found.masks[:, None], expected["boxes"], (96, 128))
        torch.testing.assert_close(pasted, expected["masks"], atol=0.02, rtol=0)


@pytest.mark.parametrize("option", tiny_hub.BUILDERS)
def test_a_saved_transformers_model_gives_what_its_own_processor_gives(shapes, tmp_path, option):
    network = tiny_hub.save(option, tmp_path / "hub", uneven_norms=True).from_pretrained(tmp_path / "hub").eval()
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "hub")
    image = Image.open(shapes / "train/train_0000.png").resize((160, 128))
    if option.startswith("rf_detr"):  # its processor resizes floats; a third of the size takes whole pixels, unrounded
        image = image.resize((192, 192))
    found, size = predict(*pretrained(f"model={option}", "model.name=hub"), F.pil_to_tensor(image))
    with torch.no_grad():
        outputs = network(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[size])
    order = expected["scores"].argsort(descending=True)
    assert len(order) == 8
    assert torch.equal(found.labels[:8], expected["labels"][order])
    torch.testing.assert_close(found.scores[:8], expected["scores"][order], atol=1e-4, rtol=0)
    torch.testing.assert_close(found.boxes[:8], expected["boxes"][order], atol=1e-2, rtol=0)
    if option == "rf_detr_seg":
        surest = outputs.logits[0].amax(dim=1).argmax()
        torch.testing.assert_close(found.masks[0], outputs.pred_masks[0, surest].sigmoid(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("option", tiny_hub.BUILDERS)
def test_known_classes_keep_their_rows_in_a_resized_head(tmp_path, option):
    tiny_hub.save(option, tmp_path / "hub")
    old, _ = pretrained(f"model={option}", "model.name=hub")
    new, _ = pretrained(f"model={option}", "model.name=hub", classes=["disc", "cat", "square", "bird"])
    resized = [name for name, tensor in new.state_dict().items() if tensor.shape != old.state_dict()[name].shape]
    assert resized and sorted(resized) == sorted(new.class_rows())
    for name in resized:
        before, after = old.state_dict()[name], new.state_dict()[name]
        assert torch.equal(after[[0, 2]], before[[2, 0]]) and torch.equal(after[4:], before[3:])


@pytest.mark.parametrize("option", tiny_hub.BUILDERS)
def test_more_queries_keep_all_weights_and_train(tmp_path, messages, option):
    tiny_hub.save(option, tmp_path / "hub")
    model, resize = pretrained(f"model={option}", "model.name=hub", "model.queries=12")
    assert "not loaded" not in messages[0] and model.network.config.num_queries == 12
    assert model.train().losses(synthetic_batch([10], resize, 3, option.endswith("seg")))["total"].isfinite()


@pytest.mark.parametrize("option", tiny_hub.BUILDERS)
def test_nan_boxes_give_a_nan_loss_and_no_exception(tmp_path, option):
    tiny_hub.save(option, tmp_path / "hub")
    model, resize = pretrained(f"model={option}", "model.name=hub")
    model.pixel_norm.std.fill_(torch.nan)
    assert model.train().losses(synthetic_batch([1], resize, 3, option.endswith("seg")))["total"].isnan()


def test_eval_scores_a_pretrained_model_without_a_checkpoint(shapes, tmp_path):
    tiny_hub.save("detr", tmp_path / "hub")
    run("eval", "model=detr", "model.name=hub", f"data.root={shapes}", "run_dir=out")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["bbox_ap_by_class"].keys() == {"disc", "square"}
    assert "is not pretrained" in run("eval", "model=mask_rcnn", f"data.root={shapes}", expect=2).output


@pytest.mark.parametrize(
    "setting", ["backbone=timm", "backbone=dinov2_small", "backbone.name=resnet50", "+backbone.name=resnet50"]
)
def test_a_model_that_brings_its_own_backbone_takes_no_other(setting):
    with pytest.raises(UserError, match="brings its own backbone"):
        compose(["model=detr", setting])


@pytest.mark.slow
def test_the_published_detr_gives_its_publishers_outputs_and_has_auxiliary_losses():
    with downloading():
        model, _ = pretrained("model=detr", "image_size=96")
    published = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50").eval()
    pixels, label = torch.randn(1, 3, 96, 128), {"class_labels": torch.tensor([1]), "boxes": torch.full((1, 4), 0.5)}
    with torch.no_grad():
        outputs = model.eval().network(pixel_values=pixels, labels=[label])
        torch.testing.assert_close(outputs.logits, published(pixel_values=pixels).logits)
    assert len(outputs.auxiliary_outputs) == 5


@pytest.mark.slow
def test_dinov2_gives_the_features_of_its_publishers_code():
    with downloading():
        backbone = timm_backbone("facebook/dinov2-small", pretrained=True, weights=None).eval()
    pixels = torch.randn(1, 3, 518, 518)
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(pixels).last_hidden_state
        torch.testing.assert_close(backbone.body.forward_features(pixels), expected, atol=2e-3, rtol=1e-3)
        assert backbone(torch.zeros(1, 3, 64, 96))[0].shape == (1, 384, 4, 6)


def test_the_example_backbone_trains_on_two_ranks_and_resumes_from_another_folder(shapes, tmp_path):
    recipe = ["+experiment=coco_seg", "backbone=small_net", f"data.root={shapes}", "image_size=64", "epochs=1"]
    run(
        "train",
        "--config-dir",
        EXAMPLE,
        *recipe,
        "trainer.devices=2",
        "data.workers=1",
        "stop_at_step=2",
        "run_dir=run",
    )
    (tmp_path / "elsewhere").mkdir()
    run("train", "resume=../run", "trust_code=true", cwd=tmp_path / "elsewhere")
    assert checkpoint(tmp_path / "run")["global_step"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("classes", [["dog", "balloon"], [f"class {number}" for number in range(90)]], ids=len)
def test_init_from_loads_all_of_a_torchvision_checkpoint_as_model_weights_does(tmp_path, messages, classes):
    stock = detection.maskrcnn_resnet50_fpn_v2().state_dict()
    torch.save(stock, tmp_path / "coco.pth")
    config, spec = compose(["model=mask_rcnn_r50_coco", "init_from=coco.pth"]).config, ModelSpec(classes, [], 100)
    weights = build_detector(
        config, spec, Origin.read("coco.pth").weights(classes, pretrained_classes(config, None))
    ).state_dict()
    assert "loaded 363 of 363 tensors" in messages[0]
    assert torch.equal(weights["fpn.layer_blocks.0.0.weight"], stock["backbone.fpn.layer_blocks.0.0.weight"])
    head = "roi_heads.box_predictor.cls_score.weight"
    assert torch.equal(weights[head][1], stock[head][18 if classes[0] == "dog" else 1])


def test_a_micro_batch_below_the_loss_group_is_said_to_do_nothing(messages):
    check_settings(compose(["model=detr"]).config, [])
    assert messages == []
    check_settings(compose(["model=detr", "micro_batch_size=1"]).config, [])
    assert "micro_batch_size=1 does not apply" in messages[0] and "with loss_group_size=1" in messages[0]
