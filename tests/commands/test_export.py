import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import detfit
from harness import run
from tests import tiny_hub


def assert_onnx_agrees(run_dir, image_path):
    session = onnxruntime.InferenceSession("model.onnx")
    assert [item.name for item in session.get_inputs()] == ["image"]
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    image = Image.open(image_path).resize((128, 96))
    boxes, scores, labels, *_ = session.run(None, {"image": np.asarray(image)})
    (expected,) = detfit.load(run_dir, device="cpu").predict(image, threshold=0)
    assert classes[labels[0]] == expected.names[0]
    np.testing.assert_allclose(scores[0], expected.scores[0], atol=0.02)
    assert np.abs(boxes[:5] - expected.boxes[0]).max(axis=1).min() < 1


def test_the_mask_model_exports_and_the_docs_snippet_runs_it(trained, shapes):
    assert "agrees with PyTorch" in run("export", f"checkpoint={trained}", "output=model.onnx").output
    assert_onnx_agrees(trained, shapes / "val/val_0000.png")
    assert "exists" in run("export", f"checkpoint={trained}", "output=model.onnx", expect=2).output

    page = (Path(__file__).parents[2] / "docs/using-a-model.md").read_text()
    (snippet,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "onnxruntime" in code]
    masks = []
    for path in sorted((shapes / "val").iterdir()):
        shutil.copy(path, "photo.jpg")
        exec(snippet, scope := {"print": lambda *_: None})
        masks += [scope["mask"]] if "mask" in scope else []
    assert any(np.asarray(mask).any() for mask in masks)


@pytest.mark.parametrize("option", ["faster_rcnn", "detr", "dfine"])
def test_other_models_export_or_are_refused(tiny, shapes, tmp_path, option):
    command = (*tiny, f"model={option}", "model.refine_boxes=true", "model.score_threshold=0.02")
    if option in tiny_hub.BUILDERS:
        tiny_hub.save(option, tmp_path / "hub")
        command = ("train", f"data.root={shapes}", f"model={option}", "model.name=hub")
    run(*command, "stop_at_step=1", "run_dir=run")
    output = run("export", "checkpoint=run", "output=model.onnx", expect=2 if option == "dfine" else 0).output
    if option == "dfine":
        assert "Only the R-CNNs and DETR" in output and not (tmp_path / "model.onnx").exists()
    else:
        assert_onnx_agrees(tmp_path / "run", shapes / "val/val_0000.png")


def test_the_weights_file_serves_predict_and_init_from_but_not_resume(tiny, trained, shapes, tmp_path):
    run("export", f"checkpoint={trained}", "output=model.safetensors")
    assert (tmp_path / "model.safetensors").stat().st_size < (trained / "checkpoints/best.ckpt").stat().st_size / 3
    small, whole = (detfit.load(path, device="cpu") for path in ("model.safetensors", trained))
    image = shapes / "val/val_0000.png"
    assert small.threshold == whole.threshold
    assert small.predict(image, 0)[0].to_coco(1) == whole.predict(image, 0)[0].to_coco(1) != []
    assert "classes carried over by name: disc" in run(*tiny, "init_from=model.safetensors", "stop_at_step=1").output
    assert "weights only" in run("train", "resume=model.safetensors", expect=2).output


def test_an_onnx_file_names_its_run(trained):
    run("export", f"checkpoint={trained}", "output=model.onnx")
    about = onnxruntime.InferenceSession("model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(about["run"]) == json.loads((trained / "run.json").read_text())
