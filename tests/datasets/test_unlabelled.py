"""Images that nobody has labelled are not background, and a source that is not for training is not trained on."""

import json
import shutil

import pytest

from detfit.config.compose import compose
from detfit.datasets.intake import load_dataset
from harness import TINY, run
from tests.datasets import exports
from tests.datasets.exports import WRITERS, export, write_json
from tests.datasets.test_formats import VIA_BOX
from tests.datasets.test_layouts import ROW, files, write_voc, write_yolo
from tests.helpers import coco, load, write_coco, write_image, write_text


def as_yolo(root, labelled):
    write_text(root / "classes.txt", "cat")
    for number in (number for number, is_labelled in enumerate(labelled, 1) if is_labelled):
        write_text(root / f"labels/{number}.txt", ROW)


def as_cvat(root, labelled):
    box = '<box label="cat" xtl="10" ytl="20" xbr="40" ybr="60"/>'
    shapes = {f"{number}.jpg": box if own else "" for number, own in enumerate(labelled, 1)}
    write_text(root / "annotations.xml", exports.cvat_file(shapes))


def as_via(root, labelled):
    regions = [{"shape_attributes": VIA_BOX, "region_attributes": {"name": "cat"}}]
    images = {n: {"filename": f"{n}.jpg", "regions": regions if own else []} for n, own in enumerate(labelled, 1)}
    write_json(root / "via.json", images)


def as_cvats_coco(root, labelled, attributes=(("occluded", False),)):
    records = [{"image_id": n, "attributes": dict(attributes)} for n, own in enumerate(labelled, 1) if own]
    write_json(root / "a.json", coco(records, [{}] * len(labelled)))


def as_cvats_darknet(root, labelled):
    (root / "images").rename(root / "obj_train_data")
    write_text(root / "obj.names", "cat")
    for number, own in enumerate(labelled, 1):
        write_text(root / f"obj_train_data/{number}.txt", ROW if own else "")


def as_cvats_voc(root, labelled):
    write_text(root / "labelmap.txt", "cat:::")
    for number, own in enumerate(labelled, 1):
        write_voc(root, number, images="images")
        if not own:
            write_text(file := root / f"Annotations/{number}.xml", file.read_text().replace("object>", "note>"))


def write_images(root, count, folder="images"):
    for number in range(1, count + 1):
        write_image(root / folder / f"{number}.jpg", seed=number)
    return root


@pytest.mark.parametrize("write", [as_yolo, as_cvat, as_via, as_cvats_coco, as_cvats_darknet, as_cvats_voc])
@pytest.mark.parametrize(("empty", "kind"), [(2, "missing_labels"), (3, "unlabelled_images")])
def test_a_few_images_without_labels_are_negatives_and_many_are_refused(tmp_path, write, empty, kind):
    write(write_images(tmp_path, 10), [number >= empty for number in range(10)])
    dataset = load(tmp_path)
    assert (dataset.splits["train"].counts()["negatives"], dataset.problems.counts) == (empty, {kind: empty})
    repaired = load(tmp_path, "data.repair=[unlabelled_images]")
    assert repaired.splits["train"].counts() == {"images": 10 - empty, "instances": 10 - empty, "negatives": 0}
    assert repaired.problems.counts == {"unlabelled_images": empty}


def test_what_the_format_marks_as_empty_is_a_negative_in_any_number(tmp_path):
    as_cvats_coco(write_images(tmp_path / "coco", 4), [True, False, False, False], attributes=())
    write_yolo(write_images(write_images(tmp_path / "yolo", 2), 12, "images/backgrounds"))
    write_text(tmp_path / "yolo/labels/2.txt", "")
    for name, negatives in (("coco", 3), ("yolo", 13)):
        dataset = load(tmp_path / name)
        assert (dataset.splits["train"].counts()["negatives"], dataset.problems.counts) == (negatives, {})


def test_a_folder_that_nobody_has_labelled_is_refused_though_its_share_is_small(tmp_path):
    as_yolo(write_images(tmp_path, 45), [True] * 45)
    for number in range(10):
        write_image(tmp_path / f"images/june/new{number}.jpg")
    assert load(tmp_path).problems.counts == {"unlabelled_images": 10}


def test_a_split_without_any_labels_is_not_scored(tmp_path):
    write_images(write_yolo(tmp_path, train="images\ntest: new/images"), 3, "new/images")
    dataset = load(tmp_path)
    assert (list(dataset.splits), dataset.problems.counts) == (["train"], {"unlabelled_split": 1})


def test_images_whose_annotations_are_orphans_are_not_background(tmp_path):
    write_coco(tmp_path, annotations=[{}, {"image_id": "img_2"}, {"image_id": "img_3"}], images=[{}] * 3)
    assert load(tmp_path).problems.counts == {"orphan_annotation": 2, "unlabelled_images": 2}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("folder", "split"), [("valid", "val"), ("test", "test")])
def test_a_source_in_one_splits_folder_keeps_that_split(tmp_path, name, folder, split):
    export(tmp_path / "set" / folder, name)
    assert list(load(tmp_path / "set").splits) == [split]
    assert list(load(shutil.make_archive("set", "zip", "set")).splits) == [split]
    assert list(load(tmp_path / "set", "data.ignore_problems=[no_training_split]").splits) == ["train"]


def only_val_in_yaml(root):
    write_text(write_yolo(root) / "data.yaml", "val: images\nnames: [cat]")


def only_val_in_subsets(root):
    write_image(root / "images/1.jpg")
    write_text(root / "a.csv", "split,file,class,x,y,w,h\nValidation,1.jpg,cat,1,1,5,5")


def only_val_in_a_list(root):
    write_text(write_voc(root, images="images") / "ImageSets/Main/val.txt", "1")


@pytest.mark.parametrize(
    "write", [only_val_in_yaml, only_val_in_subsets, only_val_in_a_list, lambda root: write_coco(root, file="val.json")]
)
def test_among_sources_one_that_declares_only_val_only_validates(tmp_path, shapes, write):
    write(tmp_path / "held")
    dataset = load_dataset(compose([f"data.sources=[{{root:{shapes}}},{{root:held}}]"]).config.data)
    assert [file for file in files(dataset)["train"] + files(dataset)["val"] if "held" in file] == [
        "held: images/1.jpg"
    ]
    assert (len(dataset.splits["train"]), len(dataset.splits["val"])) == (14, 10)


def test_a_test_set_is_checked_converted_and_scored_and_not_trained_on(tmp_path, shapes, trained):
    shutil.copytree(shapes / "val", "set/test")
    (tmp_path / "set/test.json").write_bytes((shapes / "annotations/instances_val.json").read_bytes())
    assert "data.ignore_problems=[no_training_split]" in run("train", *TINY, "data.root=set", expect=2).output
    run("check", "data.root=set", "output=check.json")
    assert list(json.loads((tmp_path / "check.json").read_text())["splits"]) == ["test"]
    run("convert", "data.root=set", "to=yolo", "output=out")
    assert list(load("out").splits) == ["test"]
    assert "Scored 9 images" in run("eval", f"checkpoint={trained}", "data.root=set", "run_dir=scored").output


def yolo_export(root, subset, stem):
    write_image(root / f"images/{subset}/{stem}.jpg")
    write_text(root / f"labels/{subset}/{stem}.txt", ROW)
    write_text(root / f"{subset}.txt", f"data/images/{subset}/{stem}.jpg")
    write_text(root / "data.yaml", f"{subset}: {subset}.txt\nnames:\n  0: cat\npath: .")


def darknet_export(root, subset, stem):
    write_image(root / f"obj_{subset}_data/{stem}.jpg")
    write_text(root / f"obj_{subset}_data/{stem}.txt", ROW)
    write_text(root / "train.txt", f"data/obj_{subset}_data/{stem}.jpg")
    write_text(root / "obj.names", "cat")
    write_text(root / "obj.data", "train = data/train.txt")


def voc_export(root, subset, stem):
    write_text(write_voc(root, stem) / f"ImageSets/Main/{subset}.txt", stem)


@pytest.mark.parametrize("write", [yolo_export, darknet_export, voc_export])
@pytest.mark.parametrize("subsets", [("Train", "Validation"), ("train", "train"), ("default", "default")])
@pytest.mark.parametrize("stems", ["ab", "aa"])
def test_an_export_for_each_split_is_one_dataset(tmp_path, write, subsets, stems):
    for folder, subset, stem in zip(("train", "validation"), subsets, stems, strict=True):
        write(tmp_path / folder, subset, stem)
    dataset = load(tmp_path)
    folders = {split: [file.partition("/")[0] for file in own] for split, own in files(dataset).items()}
    assert folders == {"train": ["train"], "val": ["validation"]}
    assert [split.counts()["instances"] for split in dataset.splits.values()] == [1, 1]


@pytest.mark.parametrize(("folder", "splits"), [("test_project", ["train", "val"]), ("validation", ["val"])])
def test_a_yaml_without_splits_in_a_folder_with_a_splits_word(tmp_path, folder, splits):
    write_text(tmp_path / folder / "data.yaml", "names: [cat]")
    for split in splits:
        write_image(tmp_path / folder / f"images/{split}/1.jpg")
        write_text(tmp_path / folder / f"labels/{split}/1.txt", ROW)
    assert files(load(tmp_path)) == {split: [f"{folder}/images/{split}/1.jpg"] for split in splits}


def test_training_images_that_are_given_for_validation_too_are_no_validation_split(tmp_path):
    dataset = load(write_yolo(tmp_path, train="images\nval: ./images"))
    assert (files(dataset), dataset.problems.counts) == ({"train": ["images/1.jpg"]}, {"val_is_train": 1})


def test_a_class_folder_inside_the_training_folder_is_for_training(tmp_path):
    names = ["train/test_tube/1.jpg", "train/flask/2.jpg", "test/flask/3.jpg"]
    write_json(tmp_path / "a.json", coco(images=[{"file_name": name} for name in names]))
    for name in names:
        write_image(tmp_path / name)
    assert files(load(tmp_path)) == {"train": names[:2], "test": names[2:]}
