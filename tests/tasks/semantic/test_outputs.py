import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import detfit
from detfit.tasks.semantic.label_map import LabelMap
from detfit.tasks.semantic.mask_images import mask_image
from harness import rows, run
from tests.tasks.semantic.scenes import CLASSES, IGNORED, scene


@pytest.mark.parametrize(
    ("ids", "palette", "mode", "expected"),
    [
        ([0, 255], None, "L", [0, 255, 254]),
        ([7, 300], None, "I;16", [7, 300, 65535]),
        ([0, 15], [[0, 0, 0], [192, 128, 128]], "P", [0, 15, 255]),
        (["#804080", "#0000c0"], None, "RGB", [[128, 64, 128], [0, 0, 192], [255, 255, 255]]),
        ([0, "cat"], None, "L", [0, 1, 255]),
    ],
)
def test_a_mask_has_the_users_own_values(ids, palette, mode, expected):
    mask_image(LabelMap.of_pixels(np.array([[0, 1, -1]] * 2)), ids, palette).save("mask.png")
    with Image.open("mask.png") as saved:
        assert (saved.mode, np.array(saved).tolist()) == (mode, [expected] * 2)
        assert not palette or saved.convert("RGB").getpixel((1, 0)) == tuple(palette[1])


def test_predict_writes_masks_overlays_and_areas(segmenter, scenes):
    Path("source/deeper").mkdir(parents=True)
    shutil.copy(scenes / "val/val1.png", "source/deeper/a.png")
    scene(5, (60, 50))[0].save("source/deeper/a.jpg")
    Path("source/=broken.png").write_text("no image")
    assert "2 masks" in run("predict", f"checkpoint={segmenter}", "source=source", "run_dir=found").output
    masks = {name: np.array(Image.open(f"found/masks/deeper/{name}")) for name in ("a.png", "a.png.png")}
    assert [mask.shape for mask in masks.values()] == [(50, 60), (72, 96)]
    with Path("found/areas.csv").open(encoding="utf-8-sig") as file:
        broken, *areas = csv.DictReader(file)
    assert not broken["file"].startswith("=") and broken["pixels"] == "" and broken["note"]
    assert [row["class"] for row in areas] == CLASSES * 2
    assert [int(row["pixels"]) for row in areas] == [(m == label).sum() for m in masks.values() for label in range(3)]
    assert len(list(Path("found/pictures/deeper").iterdir())) == 2
    (found,) = detfit.load(segmenter).predict("source/deeper/a.png")
    assert np.array_equal(found.to_mask(), masks["a.png.png"]) and found.draw().size == (96, 72)
    assert list(found.area_by_class.values()) == [int(row["pixels"]) for row in areas[3:]]
    refusal = run("predict", f"checkpoint={segmenter}", "source=source", "threshold=0.5", expect=2)
    assert "takes no threshold" in refusal.output


def test_tiles_label_an_image_that_is_too_large_for_one_pass(segmenter):
    image, truth = scene(3, (500, 400))
    whole, tiled = (detfit.load(segmenter, **keys).predict(image)[0].labels for keys in ({}, {"tiles": {"size": 96}}))
    scored = truth != IGNORED
    assert (tiled == truth)[scored].mean() > 0.95 > (whole == truth)[scored].mean()


def test_check_and_the_report_show_pixels(scenes, segmenter):
    output = run("check", "+experiment=semantic", f"data.root={scenes}", "output=check.json").output
    values = np.concatenate([np.ravel(Image.open(file)) for file in (scenes / "valannot").iterdir()])
    expected = {
        name: 100 * (values == value).mean()
        for name, value in zip([*CLASSES, "(ignored)"], [0, 1, 2, IGNORED], strict=True)
    }
    assert json.loads(Path("check.json").read_text())["percent_of_pixels"]["val"] == pytest.approx(expected, abs=1e-3)
    assert "percent of pixels" in output and "detections" not in output and Path("check_samples.jpg").exists()
    page = (segmenter / "report.html").read_text()
    assert all(words in page for words in ("Validation IoU", "IoU by class", "Confusion", "of its pixels are wrong"))


def test_the_onnx_file_has_the_checkpoints_miou(segmenter, scenes):
    run("export", f"checkpoint={segmenter}", "output=model.onnx")
    for name, model in (("own", segmenter), ("shipped", "model.onnx")):
        run("eval", f"checkpoint={model}", f"data.root={scenes}", f"run_dir={name}")
    own, shipped = (json.loads(Path(name, "metrics.json").read_text())["miou"] for name in ("own", "shipped"))
    assert shipped == pytest.approx(own, abs=0.002) and own > 0.7


def test_exported_weights_predict_as_the_run_does(segmenter, scenes):
    run("export", f"checkpoint={segmenter}", "output=model.safetensors")
    own, exported = (
        detfit.load(model).predict(scenes / "val/val1.png")[0] for model in (segmenter, "model.safetensors")
    )
    assert np.array_equal(own.labels, exported.labels)


def test_a_second_round_keeps_the_task_and_is_compared(segmenter, scenes):
    run("train", f"init_from={segmenter}", f"data.root={scenes}", "epochs=1", "logger=none", "run_dir=second")
    start = next(row for row in rows(Path("second")) if "val/miou" in row)
    assert start["step"] == 0 and start["val/miou"] > 0.7
    assert "miou" in run("compare", f"runs=[{segmenter},second]", "run_dir=both").output
    assert "disc" in Path("both/report.html").read_text()


def test_the_classes_that_are_not_asked_for_are_background(segmenter, scenes):
    whole, part = (
        detfit.evaluate(*keys, checkpoint=segmenter)["iou_by_class"] for keys in ([], ["data.classes=[disc]"])
    )
    assert part["disc"] == whole["disc"] < 1 and part["background"] > 0.9
    keys = "data.classes=[disc]", "model.max_detections=1", "to=coco"
    run("predict", f"checkpoint={segmenter}", f"source={scenes / 'val'}", *keys, "run_dir=found")
    assert np.unique(Image.open("found/masks/val1.png")).tolist() == [0, 1]
    assert len(detfit.load(segmenter, model={"max_detections": 1}).predict(scenes / "val/val1.png")[0]) == 3


def test_convert_keeps_the_classes(scenes):
    run("convert", "+experiment=semantic", f"data.root={scenes}", "to=coco", "output=coco")
    content = json.loads(next(Path("coco").rglob("*val*.json")).read_text())
    assert [category["name"] for category in content["categories"]] == CLASSES
