"""Each size's model from its published format to an export. The weights are random."""

import pytest
import timm
import torch
from PIL import Image
from torchvision.models import detection

import detfit
from harness import checkpoint, differences, rows, run
from tests import tiny_hub


def small(folder):
    weights = timm.create_model("resnet18").state_dict()
    torch.save({name: tensor + 1 if "running_var" in name else tensor for name, tensor in weights.items()}, "b.pth")
    return "backbone.weights=b.pth", "model.score_threshold=0.5", "exact=true", "micro_batch_size=1", "batch_size=2"


def medium(folder):
    """Where torchvision keeps its downloads."""
    weights = detection.maskrcnn_resnet50_fpn_v2().state_dict()
    weights |= {name: 0.1 * tensor for name, tensor in weights.items() if name.endswith("bn3.weight")}
    name = detection.MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1.url.rpartition("/")[2]
    (folder / "hub/checkpoints").mkdir(parents=True)
    torch.save(weights, folder / "hub/checkpoints" / name)
    quick = "model.rois_per_image=8", "model.test_proposals=200", "model.score_threshold=0.99", "ema.decay=null"
    return *quick, "init_classes=[[disc,frisbee]]", "exact=true", "micro_batch_size=1", "batch_size=2"


def large(folder):
    tiny_hub.save("rf_detr_seg", folder / "Roboflow/rf-detr-seg-medium")
    return ("batch_size=4",)


@pytest.mark.parametrize(
    ("size", "kind", "ending"),
    [
        (small, "rcnn", "safetensors"),
        pytest.param(medium, "rcnn", "safetensors", marks=pytest.mark.slow),
        pytest.param(medium, "rcnn", "onnx", marks=pytest.mark.variant),
        (large, "transformers", "safetensors"),
    ],
)
def test_one_and_two_ranks_agree_through_a_resume_and_the_model_exports(shapes, tmp_path, size, kind, ending):
    short = "image_size=64", "epochs=1", "trainer.limit_train_batches=2", "trainer.limit_val_batches=0.12"
    command = ("train", f"data.root={shapes}", f"size={size.__name__}", *short, "logger=none", *size(tmp_path))
    environment = {"TORCH_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    assert "not loaded" not in run(*command, "run_dir=one", env=environment).output
    run(*command, "run_dir=two", "trainer.devices=2", "stop_at_step=1", env=environment)
    run(*command, "run_dir=two", "trainer.devices=2", "resume=auto")
    assert differences(tmp_path / "one", tmp_path / "two") == []
    assert [row["step"] for row in rows(tmp_path / "two")] == ([1, 2, 2] if size is small else [0, 1, 2, 2])
    model = checkpoint(tmp_path / "two")["detfit"]["config"]["model"]
    assert (model["kind"], model.get("coco", False)) == (kind, size is medium)

    run("export", "checkpoint=two", f"output=model.{ending}")
    if ending == "safetensors":
        image = Image.open(shapes / "val/val_0000.png")
        exported, trained = (detfit.load(path).predict([image], 0)[0] for path in ("model.safetensors", "two"))
        assert exported.to_coco(1) == trained.to_coco(1)
