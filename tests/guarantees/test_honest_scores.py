"""No score rests on an image that the model was trained on, and the truth and the results are the right ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import detfit
from detfit.datasets.demo import write_shapes
from detfit.errors import UserError
from harness import TINY, checkpoint, run
from tests.helpers import coco, edit_json, write_text


def read(path):
    return json.loads(Path(path).read_text())


def evaluate(*settings):
    folder = f"out{len(list(Path().glob('out*')))}"
    output = run("eval", *settings, f"run_dir={folder}").output
    return read(f"{folder}/metrics.json"), output


def merged(shapes, root, rename=str):
    """The training and the validation images as one annotation set."""
    train, val = (read(shapes / f"annotations/instances_{split}.json") for split in ("train", "val"))
    root.mkdir()
    for split, content, shift in (("train", train, 1000), ("val", val, 0)):
        for image in content["images"]:
            name = rename(image["file_name"].replace("train_0", "a").replace("val_0", "b"))
            if name.endswith(".png"):
                shutil.copy(shapes / split / image["file_name"], root / name)
            else:
                Image.open(shapes / split / image["file_name"]).save(root / name, quality=90)
            image |= {"file_name": name, "id": image["id"] + shift}
        for row in content["annotations"]:
            row |= {"image_id": row["image_id"] + shift, "id": row["id"] + shift}
    write_text(
        root / "labels.json", json.dumps(val | {key: val[key] + train[key] for key in ("images", "annotations")})
    )
    return root


def edited(run_dir, name, change):
    content = checkpoint(run_dir)
    change(content["detfit"])
    torch.save(content, name)
    return name


@pytest.fixture(scope="module")
def own_score(trained):
    return checkpoint(trained)["detfit"]["state"]["last_validation"]


@pytest.mark.parametrize("model", ["checkpoint", "export", "older checkpoint"])
def test_training_images_are_left_out_under_any_name(trained, own_score, shapes, tmp_path, model):
    path = trained
    if model == "export":
        run("export", f"checkpoint={trained}", f"output={(path := 'model.safetensors')}")
    elif model == "older checkpoint":
        path = edited(trained, "old.ckpt", lambda stored: stored.update(format_version=1))
    metrics, output = evaluate(f"checkpoint={path}", f"data.root={merged(shapes, tmp_path / 'all')}")
    assert (metrics["images"], metrics["images_left_out"]) == (9, 14) and "trained on 14 of the 23 images" in output
    assert metrics["bbox_ap"] == pytest.approx(own_score["val/bbox_ap"])


def test_copies_that_were_saved_again_are_left_out_and_split_train_scores_everything(trained, shapes, tmp_path):
    settings = f"checkpoint={trained}", f"data.root={merged(shapes, tmp_path / 'all', lambda name: name[:-3] + 'jpg')}"
    # The training image without objects is one flat colour, which has no look to be known by.
    assert evaluate(*settings)[0]["images"] == 9 + 1
    assert {row["image_id"] for row in read("out0/predictions.json") if row["image_id"] >= 1000} <= {1031}
    assert evaluate(*settings, "split=train")[0]["images"] == 23


def test_a_set_of_training_images_alone_is_refused(trained, shapes):
    paths = "data.val.annotations=annotations/instances_train.json", "data.val.images=train"
    assert "split=train" in run("eval", f"checkpoint={trained}", *paths, expect=2).output


@pytest.mark.parametrize("model", ["with fingerprints", "older, its dataset moved"])
def test_a_corrected_label_leaves_the_holdout_as_it_was(shapes, tmp_path, model):
    older = model.startswith("older")
    root = merged(shapes, tmp_path / "all")
    run("train", *TINY, "data.root=all", "epochs=1", f"data.group_by={'name' if older else 'auto'}", "run_dir=run")
    path = edited(tmp_path / "run", "old.ckpt", lambda stored: stored.update(format_version=1)) if older else "run"
    held = checkpoint(tmp_path / "run")["detfit"]["dataset"]["val"]["images"]
    edit_json(root / "labels.json", lambda content: content["annotations"].pop())
    root.rename("moved")
    assert 0 < evaluate(f"checkpoint={path}", "data.root=moved")[0]["images"] == held < 10


def test_the_baselines_training_images_are_left_out_too(trained, shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "other")
    shutil.copy(root / "val/val_0001.png", root / "train/train_0000.png")
    shutil.copy(shapes / "train/train_0000.png", root / "val/val_0001.png")
    run("train", *TINY, "data.root=other", "epochs=1", "run_dir=baseline")
    metrics, output = evaluate(f"checkpoint={trained}", "baseline=baseline")
    assert (metrics["images"], metrics["images_left_out"]) == (8, 1) and "The baseline was trained on 1" in output


def test_init_from_hands_on_the_training_images_and_they_never_validate(trained, shapes, tmp_path):
    root = merged(shapes, tmp_path / "all")
    write_shapes(tmp_path / "new", train=4, val=1, seed=1)
    sources = "data.sources=[{root:all,val:{annotations:labels.json}},{root:new}]"
    recipe = ("train", *TINY, sources, "epochs=2", f"init_from={trained}/checkpoints/last.ckpt")
    output = run(*recipe, "stop_at_step=1", "run_dir=run").output
    assert "14 validation images were trained on earlier" in output
    run("train", "resume=run", "trainer.devices=2")
    stored = checkpoint(tmp_path / "run")["detfit"]
    assert (stored["dataset"]["val"]["images"], len(stored["trained_on"])) == (9 + 1, 14 + 4)
    assert evaluate("checkpoint=run", f"data.root={root}")[0]["images"] == 9


def test_f1_on_a_test_split_is_at_the_models_threshold(trained, shapes, own_score, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    shutil.copytree(root / "val", root / "test")
    shutil.copy(root / "annotations/instances_val.json", root / "annotations/instances_test.json")
    path = edited(
        trained, "m.ckpt", lambda own: own["state"]["last_validation"].update({"val/best_f1_threshold": 0.03})
    )
    metrics, _ = evaluate(f"checkpoint={path}", "data.root=data", "split=test")
    assert metrics["best_f1_threshold"] == 0.03 and 0 < metrics["best_f1"] < own_score["val/best_f1"]


def test_a_baseline_that_lacks_a_class_is_compared_on_the_others(trained, own_score):
    path = edited(trained, "other.ckpt", lambda stored: stored["blueprint"].update(classes=["disc", "cat", "triangle"]))
    metrics, output = evaluate(f"checkpoint={trained}", f"baseline={path}")
    found, by_class = metrics["baseline"]["bbox_ap"], metrics["bbox_ap_by_class"]
    assert by_class["square"] > 0 and metrics["bbox_ap"] == pytest.approx(own_score["val/bbox_ap"])
    assert (found["difference"], found["interval"], metrics["baseline_classes"]) == (0, [0, 0], ["disc", "triangle"])
    assert found["baseline"] == pytest.approx((by_class["disc"] + by_class["triangle"]) / 2)
    assert "classes that both sides know: disc, triangle" in output


def test_results_of_predict_are_matched_by_file_name(trained, shapes, own_score):
    """Its ids follow the sorted names, and its classes have the model's ids."""
    truth, names = read(shapes / "annotations/instances_val.json"), [9, 10, 11, 12, 1, 2, 3, 4, 5]
    Path("data/val").mkdir(parents=True)
    ids = {image["id"]: number for number, image in enumerate(truth["images"], 1)}
    for image, number in zip(truth["images"], names, strict=True):
        shutil.copy(shapes / "val" / image["file_name"], f"data/val/frame{number}.png")
        image |= {"id": ids[image["id"]], "file_name": f"val\\frame{number}.png"}
    for row in truth["annotations"]:
        row |= {"image_id": ids[row["image_id"]], "category_id": 11 - row["category_id"]}
    truth["categories"] = [row | {"id": 11 - row["id"]} for row in truth["categories"]]
    write_text(Path("data/gt.json"), json.dumps(truth))
    run("predict", f"checkpoint={trained}", "source=data/val", "threshold=0.001", "pictures=false", "run_dir=found")
    metrics = detfit.evaluate(annotations="data/gt.json", predictions="found/predictions.json")
    assert metrics["segm_ap"] == pytest.approx(own_score["val/segm_ap"], abs=1e-3)
    metrics, _ = evaluate(f"checkpoint={trained}", "data.root=data", "baseline=found/predictions.json")
    assert metrics["baseline"]["bbox_ap"]["difference"] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    ("images", "says"),
    [
        ([{"file_name": "other.jpg"}, {}], "1 of the 2 annotated images are not in the images.json"),
        ([{"file_name": "a/1.jpg"}, {}, {"file_name": "b/1.jpg"}], "1.jpg does not single out one image"),
        ([{"width": 50, "height": 40}, {}], "annotated at 100x80, and was predicted at 50x40"),
    ],
)
def test_names_that_cannot_be_matched_are_refused(images, says):
    write_text(Path("gt.json"), json.dumps(coco(images=[{}, {}])))
    write_text(
        Path("found/images.json"), json.dumps({key: coco(images=images)[key] for key in ("images", "categories")})
    )
    with pytest.raises(UserError, match=says):
        detfit.evaluate(annotations="gt.json", predictions=write_text(Path("found/predictions.json"), "[]"))


def test_results_of_an_unknown_class_are_refused_unless_the_classes_are_named():
    rows = [{"image_id": 1, "category_id": category, "bbox": [10, 20, 30, 40], "score": 1} for category in (1, 0)]
    files = {"annotations": write_text(Path("gt.json"), json.dumps(coco()))}
    files["predictions"] = write_text(Path("found.json"), json.dumps(rows))
    with pytest.raises(UserError, match=r"result 1: category_id 0 is not in the annotations.*data\.classes"):
        detfit.evaluate(**files)
    assert detfit.evaluate("data.classes=[cat]", **files)["bbox_ap"] == pytest.approx(1)


def test_given_truth_is_scored_as_given():
    """Boxes past the edge, outside the image, and at odds with their polygon."""
    boxes = [[70, 50, 60, 60], [-30, -20, 50, 40], [150, 10, 20, 20], [40, 5, 20, 30]]
    annotations = [{"bbox": box, "area": box[2] * box[3]} for box in boxes]
    annotations[3]["segmentation"] = [[0, 60, 10, 60, 10, 70]]
    write_text(Path("gt.json"), json.dumps(coco(annotations)))
    rows = [{"image_id": 1, "category_id": 1, "bbox": box, "score": 0.9} for box in boxes]
    metrics = detfit.evaluate(annotations="gt.json", predictions=write_text(Path("found.json"), json.dumps(rows)))
    assert (metrics["bbox_ap"], metrics["best_f1"]) == pytest.approx((1, 1))


def test_a_report_is_never_overwritten_and_one_that_fails_fails_the_command(monkeypatch):
    files = {
        "annotations": write_text(Path("gt.json"), json.dumps(coco())),
        "predictions": write_text(Path("p.json"), "[]"),
    }
    write_text(Path("mine/report.html"), "mine")
    with pytest.raises(UserError, match=r"report\.html"):
        detfit.evaluate(**files, run_dir="mine")
    assert Path("mine/report.html").read_text() == "mine"

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("detfit.report.page.write_file", full_disk)
    with pytest.raises(detfit.errors.DetfitError, match="No space left"):
        detfit.evaluate(**files, run_dir="out")
