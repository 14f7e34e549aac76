import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import detfit
from detfit.commands import request_for
from detfit.config.objects import overrides_for
from detfit.config.targets import GIVEN
from detfit.inference.runner import TorchRunner
from detfit.inference.stored import StoredModel, open_model
from harness import checkpoint, run
from tests.helpers import truncate


def results(folder):
    return [json.loads((folder / name).read_text()) for name in ("predictions.json", "images.json")]


def test_a_folder_gives_results_and_pictures_and_an_unreadable_image_is_named(trained, shapes, tmp_path):
    shutil.copytree(shapes / "val", tmp_path / "new images/inner")
    truncate(tmp_path / "new images/inner/val_0002.png")
    output = run("predict", f"checkpoint={trained}", "source=new images", "run_dir=out").output
    assert "val_0002.png, which cannot be read" in output
    found, listed = results(tmp_path / "out")
    assert [image["id"] for image in listed["images"]] == [1, 2, 4, 5, 6, 7, 8, 9]
    assert listed["categories"][0] == {"id": 2, "name": "disc"}
    assert len(list(tmp_path.glob("out/pictures/inner/*.png.jpg"))) == 8
    threshold = checkpoint(trained)["detfit"]["state"]["last_validation"]["val/best_f1_threshold"]
    assert found and min(row["score"] for row in found) > threshold - 1e-6
    assert {row["category_id"] for row in found} <= {2, 5, 9}


def test_a_glob_gives_what_eval_gives(trained, shapes, tmp_path):
    source = f"source={shapes}/val/*_000[0-2].png"
    run("predict", f"checkpoint={trained}", source, "threshold=0", "model.max_detections=20", "run_dir=out")
    run("eval", f"checkpoint={trained}", "model.max_detections=20", "run_dir=scores")
    found, listed = results(tmp_path / "out")
    evaluated = [row for row in json.loads((tmp_path / "scores/predictions.json").read_text()) if row["image_id"] <= 16]
    assert len(listed["images"]) == 3
    np.testing.assert_allclose([row["bbox"] for row in found], [row["bbox"] for row in evaluated], atol=0.02)
    assert "has no images" in run("predict", f"checkpoint={trained}", "source=none/*.png", expect=2).output


def test_python_takes_paths_pil_images_and_arrays(trained, shapes):
    path, model = shapes / "val/val_0000.png", detfit.load(trained, device="cpu")
    image = Image.open(path)
    first, *others = model.predict([path, str(path), image, np.asarray(image), np.asarray(image) / 255], threshold=0)
    assert len(first) > 0 and first.masks.shape == (len(first), image.height, image.width)
    assert set(first.names) <= set(model.classes) and first.draw().size == image.size
    for other in others:
        np.testing.assert_allclose(other.boxes, first.boxes, atol=0.02)
    (nothing,) = model.predict(np.asarray(image)[..., 0], threshold=1)
    assert (nothing.boxes.shape, nothing.masks.shape) == ((0, 4), (0, image.height, image.width))
    for wrong in (np.zeros((3, 50, 50)), np.full((50, 50, 3), 200.0), "missing.jpg", [7]):
        with pytest.raises(detfit.UserError, match="Give"):
            model.predict(wrong)


def test_a_model_that_saw_four_objects_at_most_counts_a_crowd(trained, tmp_path):
    crowd = Image.new("RGB", (22 * 80, 15 * 80), (50, 50, 50))
    for number in range(330):
        ImageDraw.Draw(crowd).circle((40 + number % 22 * 80, 40 + number // 22 * 80), 28, (210, 100, 100))
    crowd.save("crowd.png")
    # At the scale of its training.
    settings = ("source=crowd.png", "image_size=704", "threshold=0.25", "pictures=false")
    assert "may have more" not in run("predict", f"checkpoint={trained}", *settings, "run_dir=out").output
    (counts,), objects = (
        list(csv.DictReader((tmp_path / "out" / name).read_text("utf-8-sig").splitlines()))
        for name in ("counts.csv", "objects.csv")
    )
    centres = np.array([(row["centroid_x"], row["centroid_y"]) for row in objects if row["centroid_x"]], float)
    cells = np.unique(centres[(np.abs(centres % 80 - 40) < 10).all(axis=1)] // 80, axis=0)
    assert int(counts["total"]) == len(objects) >= len(cells) > 300


def test_the_caps_rise_also_for_a_backbone_that_was_given_as_an_object(trained, monkeypatch):
    stored = open_model(request_for("predict", []), "predict", str(trained))
    seen, build = [], StoredModel.build
    monkeypatch.setattr(StoredModel, "build", lambda *arguments: seen.append(dict(GIVEN)) or build(*arguments))
    with overrides_for({"backbone": lambda: None}):
        runner = TorchRunner(stored, torch.device("cpu"), 1)
    runner.rows_to_score(Image.new("RGB", (64, 64)), 0, (64, 64), most=400)
    assert seen[0] == seen[1] != {} and not GIVEN
