import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from detfit import DetfitError, UserError
from detfit.commands import convert as convert_command
from detfit.commands import request_for
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.masks import polygon_rle, rle_pixels
from detfit.datasets.writers import copies
from detfit.images.decoding import decode
from harness import run
from tests.datasets.exports import pixels as rasterised
from tests.helpers import coco, load, write_coco, write_image, write_text

FORMATS = ("coco", "yolo", "labelme")
SIZE = (80, 100)


def convert(root, to, *overrides, output="out"):
    convert_command.run(request_for("convert", [f"data.root={root}", f"to={to}", f"output={output}", *overrides]))
    return Path(output)


def objects(root, *overrides):
    """By split and file name, each object's class, box, pixels and crowd mark."""
    dataset, found = load(root, *overrides), {}
    for name, split in dataset.splits.items():
        found |= {(name, split.path(position).name): [] for position in range(len(split))}
        for row in truth_rows(split, masks=True):
            mask, size = row["segmentation"], split.size(row["image_id"])
            pixels = mask and rle_pixels(mask if isinstance(mask, dict) else polygon_rle(mask, size))
            own = found[name, split.path(row["image_id"]).name]
            own.append((dataset.classes[row["category_id"]], row["bbox"], pixels, row["iscrowd"]))
    return found


def assert_same(found, expected, least_iou=0.995):
    assert found.keys() == expected.keys() and any(expected.values())
    for image, own in expected.items():
        for (name, box, pixels, _), (old_name, old_box, old_pixels, _) in zip(found[image], own, strict=True):
            assert name == old_name and box == pytest.approx(old_box, abs=0.01)
            assert (pixels is None) == (old_pixels is None)
            assert pixels is None or (pixels & old_pixels).sum() >= least_iou * (pixels | old_pixels).sum()


def masked(*polygons, pixels=None, **more):
    rle = None if pixels is None else coco_mask.encode(np.asfortranarray(pixels, np.uint8))
    mask = list(polygons) or rle | {"counts": rle["counts"].decode()}
    return {"segmentation": mask, "bbox": None, "area": None} | more


@pytest.mark.parametrize("to", FORMATS)
def test_a_dataset_is_read_back_with_the_same_objects_and_image_bytes(shapes, to):
    assert_same(objects(convert(shapes, to)), objects(shapes))
    (copy,) = Path("out").rglob("val_0003.png")
    assert copy.read_bytes() == (shapes / "val/val_0003.png").read_bytes()


def test_the_command_writes_repaired_coco_with_the_users_ids(tmp_path):
    annotations = [{"bbox": [90, 70, 30, 30], "image_id": 7}, {"bbox": [5, 5, 0, 0], "image_id": 7}]
    annotations = [own | {"category_id": 4} for own in annotations]
    write_coco(tmp_path / "data", annotations=annotations, images=[{"id": 7}], categories=[{"id": 4, "name": "cat"}])
    assert "were clipped" in run("convert", "data.root=data", "to=coco", "output=data/out").output
    written = COCO("data/out/annotations/instances_train.json")
    assert [(row["image_id"], row["category_id"], row["bbox"]) for row in written.anns.values()] == [
        (7, 4, [90, 70, 10, 10])
    ]
    assert Path("data/out/images/train", written.imgs[7]["file_name"]).exists()
    assert len(load("data").splits["train"]) == 1  # the copy inside the dataset is not taken for more of it


@pytest.mark.parametrize("to", FORMATS)
def test_holes_parts_and_crowds_are_kept_as_far_as_the_format_can_and_counted(tmp_path, to, messages):
    ring = np.zeros(SIZE)
    ring[0:40, 0:50], ring[10:30, 10:30], ring[15:20, 15:20] = 1, 0, 1  # with an island in its hole
    apart, overlapping = [60, 5, 90, 5, 75, 30], [20, 50, 60, 50, 60, 70, 20, 70]
    annotations = [
        masked(pixels=ring),
        masked(apart, [60, 40, 90, 40, 75, 60]),
        masked(overlapping, [40, 55, 80, 55, 80, 78, 40, 78]),
        {},
        masked(pixels=ring, iscrowd=1),
    ]
    expected = objects(write_coco(tmp_path / "data", annotations=annotations))
    found, said = objects(convert("data", to)), "\n".join(messages)
    if to != "coco":
        assert expected["train", "1.jpg"].pop()[-1] == 1
    if to == "yolo":  # a box among polygons is a rectangle
        name, box, _, crowd = expected["train", "1.jpg"].pop()
        expected["train", "1.jpg"].append((name, box, rasterised([10, 20, 40, 20, 40, 60, 10, 60]), crowd))
    assert_same(found, expected)
    assert ("1 crowd regions were left out" in said) == ("1 masks have holes" in said) == (to != "coco")
    assert ("2 objects have several parts" in said) == ("1 objects have only a box" in said) == (to == "yolo")


def test_a_yolo_polygon_is_cut_at_the_edge_of_its_image(tmp_path):
    write_coco(tmp_path / "data", annotations=[masked([50, 10, 150, 40, 50, 70])])
    numbers = np.loadtxt(convert("data", "yolo") / "labels/train/1.txt")
    assert numbers.min() >= 0 and numbers.max() == 1
    (found,), (expected,) = (objects(root)["train", "1.jpg"] for root in ("out", "data"))
    assert (found[2] == expected[2]).all()


@pytest.mark.parametrize("to", FORMATS)
def test_class_names_stay_text(tmp_path, to):
    names = ["yes", "1", "1e3", "null", "a: b # c", '"猫"', "=1+1"]
    categories = [{"id": f"id {n}", "name": name} for n, name in enumerate(names)]
    annotations = [{"category_id": category["id"]} for category in categories]
    write_coco(tmp_path / "data", annotations=annotations, categories=categories)
    assert [name for name, *_ in objects(convert("data", to))["train", "1.jpg"]] == names
    if to == "yolo":
        assert yaml.safe_load(Path("out/data.yaml").read_text())["names"] == names
    if to == "coco":
        assert list(COCO("out/annotations/instances_train.json").cats) == [1, 2, 3, 4, 5, 6, 7]


def test_images_of_one_name_all_keep_their_own_labels(tmp_path, messages):
    files = ["a/x.jpg", "b/x.jpg", "b/X.png", "b_x.jpg"]
    annotations = [{"image_id": n, "bbox": [n, 0, 10, 10]} for n in range(1, 5)]
    write_text(tmp_path / "data/all.json", json.dumps(coco(annotations, [{"file_name": file} for file in files])))
    for seed, file in enumerate(files):
        write_image(tmp_path / "data" / file, seed=seed)
    found = objects(convert("data", "yolo"))
    assert len(found) == 4 and any(line.startswith("3 images share a name") for line in messages)
    for (_, name), ((_, box, *_),) in found.items():
        assert Path("out/images/train", name).read_bytes() == Path("data", files[round(box[0]) - 1]).read_bytes()


@pytest.mark.parametrize(
    ("stored", "orientation", "exif", "redrawn"),
    [
        ((80, 100), 6, "apply", False),
        ((100, 80), 6, "apply", True),
        ((100, 80), 3, "ignore", True),
        ((200, 160), 1, "apply", True),
    ],
)
def test_a_copy_shows_the_frame_that_was_labelled(tmp_path, stored, orientation, exif, redrawn, messages):
    write_coco(tmp_path / "data", images=[{"file_name": "a.png"}])
    tags = Image.Exif()
    tags[0x0112] = orientation
    write_image(original := tmp_path / "data/images/a.png", stored, exif=tags)
    copy = decode(convert("data", "yolo", f"data.exif={exif}") / "images/train/a.png")
    assert copy.tobytes() == decode(original, SIZE, exif == "apply").resize(SIZE[::-1]).tobytes()
    assert any("were saved anew" in line for line in messages) == redrawn


def test_an_unreadable_image_is_left_out_and_named(tmp_path, messages):
    write_text(write_coco(tmp_path / "data", images=[{}, {}]) / "images/2.jpg", "no image")
    assert list(objects(convert("data", "coco"))) == [("train", "1.jpg")]
    assert any(line.startswith("1 images cannot be read") and "2.jpg" in line for line in messages)


def test_nothing_is_overwritten_and_a_failure_leaves_no_half_dataset(tmp_path, monkeypatch):
    write_coco(tmp_path / "data")
    for output in ("data", "data/annotations.json"):
        with pytest.raises(UserError, match="new or empty folder"):
            convert("data", "coco", output=output)
    with pytest.raises(UserError, match=r"needs to=coco\|yolo\|labelme"):
        convert("data", "null")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(DetfitError, match="No space left"):
        patch.setattr(copies.shutil, "copyfile", full_disk)
        convert("data", "coco")
    assert not list(Path("out").glob("[!.]*"))
    assert_same(objects(convert("data", "coco")), objects("data"))


@pytest.mark.parametrize(
    ("splits", "written"),
    [
        (["train"], {"train": "images/train", "val": "images/train"}),
        (["train", "test"], {"train": "images/train", "val": "images/train", "test": "images/test"}),
        (["val"], {"train": [], "val": "images/val"}),
    ],
)
def test_data_yaml_has_the_two_splits_that_ultralytics_needs_and_is_read_back_as_it_was(tmp_path, splits, written):
    for split in splits:
        write_coco(tmp_path / "data", file=f"{split}/a.json", folder=split)
    assert yaml.safe_load((convert("data", "yolo") / "data.yaml").read_text()) == written | {"names": ["cat"]}
    assert list(load("out").splits) == splits


def test_coco_has_no_rle_for_label_studio_and_no_category_0_for_cvat(tmp_path):
    pixels = np.random.default_rng(0).random((8, 10)).repeat(10, 0).repeat(10, 1) < 0.6
    annotations = [masked(pixels=pixels, category_id=0, iscrowd=crowd) for crowd in (0, 1)]
    write_coco(tmp_path / "data", annotations=annotations, categories=[{"id": 0, "name": "cat"}])
    written = COCO(convert("data", "coco") / "annotations/instances_train.json")
    rows = list(written.anns.values())
    assert [(row["category_id"], type(row["segmentation"]), row["iscrowd"]) for row in rows] == [
        (1, list, 0),
        (1, list, 1),
    ]
    assert_same(objects("out"), objects("data"), least_iou=1)


@pytest.mark.parametrize("to", FORMATS)
def test_copies_have_names_and_formats_that_every_tool_and_disk_takes(tmp_path, to):
    files = ["a.gif", "b.jfif", f"{'é' * 125}1.ppm", f"{'é' * 125}2.jpg"]
    annotations = [{"image_id": n, "bbox": [n, 0, 10, 10]} for n in range(1, 5)]
    write_text(tmp_path / "data/all.json", json.dumps(coco(annotations, [{"file_name": file} for file in files])))
    for file in files:
        write_image(tmp_path / "data" / file)
    found = {round(box[0]): Path(name).suffix for (_, name), ((_, box, *_),) in objects(convert("data", to)).items()}
    assert found == {1: ".png", 2: ".jpg", 3: ".png", 4: ".jpg"}
