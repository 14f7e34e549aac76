"""Class masks: where they lie, which image and split each belongs to, and what their classes are called."""

import json

import numpy as np
import pytest
from PIL import Image

from detfit.datasets.class_masks import reading
from detfit.errors import UserError
from tests import helpers
from tests.datasets.class_mask_sets import (
    BLACK,
    GREEN,
    RED,
    classes,
    files,
    labels,
    load,
    paletted,
    scene,
    write,
    write_plain,
)
from tests.helpers import truncate, write_coco, write_image, write_text


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/{n}.png", "{split}annot/{n}.png"),
        ("{split}/{n}.png", "{split}_labels/{n}_L.png"),
        ("images/{split}/{n}.jpg", "annotations/{split}/{n}.png"),
        ("{split}/images/{n}.jpg", "{split}/masks/{n}.PNG"),
        ("{split}/{n}_jpg.rf.1f.jpg", "{split}/{n}_jpg.rf.1f_mask.png"),
        ("{split}/{n}_sat.jpg", "{split}/{n}_mask.png"),
        ("img_dir/{split}/image_{n}.tif", "ann_dir/{split}/mask_{n}.tif"),
        ("{split}_images/{n}.jpg", "{split}_masks/{n}.jpg.png"),
        ("{split}/Image/{n}.jpg", "{split}/GroundTruth/{n}_1stHO.bmp"),
        ("{split}/photos/{n}.jpg", "{split}/mask_images/{n}.gif"),
        ("{split}/{n}.jpg", "{split}/{n}.png"),
        ("{split}/case{n}/img.png", "{split}/case{n}/label.png"),
        ("seg/{split}/{n}/images/0.png", "seg/{split}/{n}/masks/0.png"),
    ],
)
def test_each_mask_finds_its_image_and_split(tmp_path, image, mask):
    masks = {("train", 1): scene(), ("train", 2): scene(0, 2, 1), ("val", 1): scene(1, 0, 2)}
    for (split, n), pixels in masks.items():
        write(tmp_path, image.format(split=split, n=n), mask.format(split=split, n=n), pixels)
    dataset = load(tmp_path)
    assert classes(dataset) == {0: "0", 1: "1", 2: "2"} and not dataset.problems.counts
    assert dataset.splits["train"].sources[0].every_pixel_labelled
    for (split, n), pixels in masks.items():
        assert (labels(dataset, files(dataset)[split].index(image.format(split=split, n=n)), split) == pixels).all()


def test_pascal_voc(tmp_path):
    colours = {15: (192, 128, 128), 255: (224, 224, 192)}
    for n in (1, 2):
        stem = f"2007_00000{n}"
        write(tmp_path, f"JPEGImages/{stem}.jpg", f"SegmentationClass/{stem}.png", paletted(scene(0, 15, 255), colours))
        write(tmp_path, None, f"SegmentationObject/{stem}.png")
        write_text(tmp_path / f"Annotations/{stem}.xml", "<annotation></annotation>")
    for task, order in {"Segmentation": (1, 2), "Main": (2, 1)}.items():
        for split, n in zip(("train", "val"), order, strict=True):
            write_text(tmp_path / f"ImageSets/{task}/{split}.txt", f"2007_00000{n}\n")
    dataset = load(tmp_path)
    assert files(dataset) == {"train": ["JPEGImages/2007_000001.jpg"], "val": ["JPEGImages/2007_000002.jpg"]}
    assert len(dataset.classes) == 21 and dataset.classes[::15] == ("background", "person")
    assert (labels(dataset) == scene(0, 15, -1, int)).all()
    assert dataset.splits["val"].sources[0].palette[15] == (192, 128, 128)


def test_a_dataset_that_only_borrows_the_folders_of_voc_does_not_get_its_names(tmp_path):
    write(tmp_path, "VOC2007/JPEGImages/a.jpg", "VOC2007/SegmentationClass/a.png")
    assert load(tmp_path).classes == ("0", "1", "2")


@pytest.mark.parametrize("has_train_ids", [False, True])
def test_cityscapes(tmp_path, has_train_ids):
    kinds = {
        "labelIds": scene(7, 26, 4),
        "instanceIds": scene(7, 26001, 4, np.uint16),
        "color": scene(RED, GREEN, BLACK),
    }
    if has_train_ids:
        kinds["labelTrainIds"] = scene(0, 13, 255)
    for place in ("train/aachen/aachen_000000_000019", "val/lindau/lindau_000001_000019"):
        for kind, pixels in kinds.items():
            write(tmp_path, f"leftImg8bit/{place}_leftImg8bit.png", f"gtFine/{place}_gtFine_{kind}.png", pixels)
        write_text(tmp_path / f"gtFine/{place}_gtFine_polygons.json", "{}")
    dataset = load(tmp_path)
    assert len(dataset.classes) == 19 and classes(dataset)[13 if has_train_ids else 26] == "car"
    assert (labels(dataset, 0, "val") == scene(0, 13, -1, int)).all()
    assert list(dataset.problems.counts) == ["ignored_value"]
    assert len(load(tmp_path, "data.ignore_index=null").classes) == (20 if has_train_ids else 34)


def test_ade20k(tmp_path):
    write(tmp_path, "images/training/ADE_train_00000001.jpg", "annotations/training/ADE_train_00000001.png")
    assert classes(load(tmp_path)) == {1: "1", 2: "2"}
    rows = "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11\t1\twall\n2\t0.1\t6\t6\tbuilding, edifice\n3\t0.08\t8\t7\tsky\n"
    write_text(tmp_path / "objectInfo150.txt", rows)
    dataset = load(tmp_path)
    assert classes(dataset) == {1: "wall", 2: "building", 3: "sky"} and (labels(dataset) == scene(-1, 0, 1, int)).all()


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("classes.txt", "background\nbig cat\ndog\n"),
        ("CLASSES.TXT", "big cat\r\n\r\ndog"),
        ("labels.txt", "__ignore__\nbackground\nbig cat\ndog"),
        ("codes.txt", "background, big cat, dog"),
        ("class_names.txt", "# my classes\n2 dog\n0 background\n1 big cat"),
        ("labels.txt", "Classes of my project\nbig cat: 1\ndog: 2"),
        ("images/_classes.csv", "Pixel Value, Class\n0, background\n1, big cat\n2, dog"),
        ("classes.csv", "Legend;;\n\nCLASS;LABEL;\n2,0;dog;\n;;\n1,0;big cat;\n"),
        ("class_dict.csv", "name,r,g,b\nbackground,0,0,0\nbig cat,9,9,0\ndog,0,9,9"),
        ("id2label.json", '{"0": "background", "1": "big cat", "2": "dog"}'),
        ("classes.json", '{"classes": [{"id": 2, "name": "dog"}, {"id": 1, "name": "big cat"}]}'),
        ("data.yaml", "train: images\nnames: [background, big cat, dog]"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_names_of_values(tmp_path, file, text, encoding):
    write_text(write_plain(tmp_path, scene()) / file, text, encoding)
    dataset = load(tmp_path)
    assert classes(dataset) == {0: "background", 1: "big cat", 2: "dog"}
    assert list(dataset.problems.counts) == ([] if "background" in text else ["unlisted_background"])


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:0,128,0::\nbig cat:255,0,0::"),
        ("label_colors.txt", "0 128 0\tdog\n255 0 0\t\tbig cat"),
        ("legend.txt", "dog (0, 128, 0)\nbig cat 255,0,0"),
        ("palette.txt", "2 dog #008000\n1 big cat 2.55E+02 0 0"),
        ("class_dict_seg.csv", "name, r, g, b\ndog, 0, 128, 0\nbig cat, 255, 0, 0"),
        ("colors.csv", "Class;Colour\ndog;#008000\nbig cat;#FF0000"),
        ("classes.csv", 'id,name,rgb\n7,dog,"(0, 128, 0)"\n8,big cat,"(255, 0, 0)"'),
        ("obj_class_to_machine_color.json", json.dumps({"dog": GREEN, "big cat": RED})),
    ],
)
def test_names_of_colours(tmp_path, file, text):
    for root, pixels, ids in (
        (tmp_path / "rgb", scene(BLACK, RED, GREEN), ["#000000", "#ff0000", "#008000"]),
        (tmp_path / "palette", paletted(scene(), {1: RED, 2: GREEN}), [0, 1, 2]),
    ):
        write_text(write_plain(root, pixels) / file, text)
        dataset = load(root)
        assert classes(dataset) == dict(zip(ids, ["background", "big cat", "dog"], strict=True))
        assert (np.array(dataset.classes)[labels(dataset)] == scene("background", "big cat", "dog", str)).all()


@pytest.mark.parametrize(
    ("values", "text", "expected"),
    [
        ((0, 255, 255), "background\ncrack", {0: "background", 255: "crack"}),
        ((0, 255, 255), "crack", {0: "background", 255: "crack"}),
        ((0, 255, 255), "0 road\n1 crack", {0: "road", 255: "crack"}),
        ((0, 128, 255), "a\nb\nc", {0: "a", 128: "b", 255: "c"}),
        ((1, 2, 3), "a\nb\nc", {1: "a", 2: "b", 3: "c"}),
        ((0, 1, 255), "background\na\nb", {0: "background", 1: "a", 2: "b"}),
        ((0, 128, 255), "0 a\n128 b", {0: "a", 128: "b"}),
        ((0, 1, 255), "0 a\n1 b\n255 c", {0: "a", 1: "b", 255: "c"}),
        ((0, 1, 2), "Unlabeled\na\nb", {1: "a", 2: "b"}),
        ((0, 1, 1), "unlabeled\ncrack", {0: "unlabeled", 1: "crack"}),
        ((0, 1, 2), "grade 1\ngrade 2\ngrade 3", {0: "grade 1", 1: "grade 2", 2: "grade 3"}),
        ((0, 1, 2), "grade 2,0\ngrade 3,1\ngrade 4,2", {0: "grade 2", 1: "grade 3", 2: "grade 4"}),
        ((0, 1, 2), "0 grade 2\n1. grade 3\n2 - grade 4", {0: "grade 2", 1: "grade 3", 2: "grade 4"}),
        ((0, 1, 2), "a 1:0,0,0::\na 2:9,0,0:x,y:\na 3:0,9,0::", {0: "a 1", 1: "a 2", 2: "a 3"}),
        ((0, 1, 2), "car (big)\nbus (2)\n3d sign", {0: "car (big)", 1: "bus (2)", 2: "3d sign"}),
        ((0, 1, 2), "land\nwater\nland", {0: "land", 1: "water"}),
        ((1, 2, 2), "background\na\nb", {0: "background", 1: "a", 2: "b"}),
    ],
)
def test_how_a_list_meets_the_values(tmp_path, values, text, expected):
    write_text(write_plain(tmp_path, scene(*values), scene(*values)) / "classes.txt", text)
    dataset = load(tmp_path)
    dataset.problems.raise_refusals()
    assert classes(dataset) == expected and labels(dataset).max() > 0


def test_lists_may_name_the_mask_beside_the_image(tmp_path):
    for stem, split in {"a 1": "train", "b 1": "val"}.items():
        write(tmp_path, f"images/{stem}.jpg", f"labels/{stem}_gt.png")
        write_text(tmp_path / f"{split}_list.txt", f"images/{stem}.jpg labels/{stem}_gt.png")
    assert files(load(tmp_path)) == {"train": ["images/a 1.jpg"], "val": ["images/b 1.jpg"]}


def test_folders_of_any_name_can_be_given(tmp_path):
    write(tmp_path, "x/1.png", "y/1.png")
    write(tmp_path, "p/1.png", "q/1.png", scene(0, 2, 2))
    for settings in ([], ["data.format=class_masks"]):
        with pytest.raises(UserError, match=r"o class masks.*data.train.annotations"):
            load(tmp_path, *settings)
    dataset = load(
        tmp_path, "data.train.images=x", "data.train.annotations=y", "data.val.images=p", "data.val.annotations=q"
    )
    assert files(dataset) == {"train": ["x/1.png"], "val": ["p/1.png"]}
    assert (labels(dataset, 0, "val") == scene(0, 2, 2)).all()


def test_an_image_or_a_mask_that_is_missing_or_damaged_is_counted_and_left_out(tmp_path):
    write_plain(tmp_path, *[scene()] * 6)
    (tmp_path / "masks/0.png").unlink()
    (tmp_path / "images/1.jpg").unlink()
    truncate(tmp_path / "masks/2.png")
    dataset = load(tmp_path)
    assert len(dataset.splits["train"]) == 3
    assert dataset.problems.counts == {"missing_image": 1, "unreadable_image": 1, "unannotated_image": 1}


def test_without_class_masks_the_objects_are_read(tmp_path):
    for name in ("cat", "dog"):
        write(tmp_path / "folders", "images/a.jpg", f"masks/{name}/a.png", scene(0, 255, 0))
    write(write_coco(tmp_path / "coco"), None, "instance_masks/1.png")
    write_image(tmp_path / "coco/images/1.png")
    for root, names in {"folders": ("cat", "dog"), "coco": ("cat",)}.items():
        dataset = load(tmp_path / root)
        assert dataset.classes == names and not dataset.splits["train"].sources[0].every_pixel_labelled


def test_the_instance_task_is_told_of_the_semantic_one(tmp_path):
    write(tmp_path / "camvid", "train/a.jpg", "trainannot/a.png")
    for root in (tmp_path / "camvid", write_plain(tmp_path / "plain", scene(0, 255, 255))):
        with pytest.raises(UserError, match=r"\+experiment=semantic"):
            helpers.load(root).problems.raise_refusals()


def test_the_second_opening_reads_no_mask_until_something_changes(tmp_path, monkeypatch):
    write_plain(tmp_path, paletted(scene(0, 1, 255), {1: RED}))
    first = load(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(reading, "read_mask")
        second = load(tmp_path)
    assert (first.fingerprint(), first.problems) == (second.fingerprint(), second.problems)
    assert first.splits["train"].sources == second.splits["train"].sources
    assert load(tmp_path, "data.ignore_index=null").classes == ("0", "1", "255")
    write_text(tmp_path / "classes.txt", "sea\nland")
    assert load(tmp_path).classes == ("sea", "land")
    Image.fromarray(scene(1, 0, 0)).save(tmp_path / "masks/0.png")
    assert (labels(load(tmp_path)) == scene(1, 0, 0)).all()
    write_image(tmp_path / "images/0.jpg", size=(200, 160))
    assert "rescaled_mask" in load(tmp_path).problems.counts


def test_each_side_of_a_holdout_gets_some_foreground(tmp_path):
    write_plain(tmp_path, *[scene(0, 1, 1)] * 2, *[scene(0, 0, 0)] * 12)
    assert all(1 in split.objects.labels for split in load(tmp_path, with_validation=True).splits.values())


def test_camvid(real_data):
    dataset = load(real_data / "camvid")
    assert [len(split) for split in dataset.splits.values()] == [367, 101]
    assert dataset.category_ids == list(range(11)) and dataset.classes[::10] == ("sky", "cyclist")
    for position in (0, 100):
        stored = np.asarray(Image.open(real_data / f"camvid/valannot/{dataset.splits['val'].path(position).stem}.png"))
        assert (labels(dataset, position, "val") == np.where(stored == 11, -1, stored.astype(int))).all()
