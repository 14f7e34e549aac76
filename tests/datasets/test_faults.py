"""Datasets that are easy to misread: each is read as it is meant, or its cause is named."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from detfit.config.compose import compose
from detfit.datasets.formats.names import split_named_in
from detfit.datasets.intake import load_dataset
from detfit.errors import UserError
from tests.datasets.exports import export, mask_of, write_json
from tests.datasets.test_layouts import ROW, files, write_voc, write_yolo
from tests.helpers import coco, load, write_coco, write_image, write_text

BOX = [10, 20, 30, 40]
EXPERIMENTS = Path(__file__).parents[2] / "configs/experiment"
OUTER, INNER = [10, 20, 40, 20, 40, 60, 10, 60], [20, 30, 20, 40, 30, 40, 30, 30]


def remedies(root):
    """What each remedy that the refusal offers leads to, typed as it is printed."""
    with pytest.raises(UserError) as caught:
        load(root)
    lines = str(caught.value).splitlines()[1:]
    return [load_dataset(compose([f"data.root={root}", *shlex.split(line)]).config.data, False) for line in lines]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("layout", ["{kind}/{place}", "{place}/{kind}"])
def test_voc_files_of_one_name_in_several_folders(tmp_path, layout, listed):
    for place in "xy":
        folder, images = (layout.format(kind=kind, place=place) for kind in ("Annotations", "JPEGImages"))
        write_voc(tmp_path, "0", folder, images, name=place)
        write_image(tmp_path / images / "0.jpg", seed=ord(place))
    if listed:
        write_text(tmp_path / "ImageSets/Main/train.txt", "x/0\ny\\0.jpg\n")
    dataset = load(tmp_path)
    assert files(dataset) == {"train": [layout.format(kind="JPEGImages", place=place) + "/0.jpg" for place in "xy"]}
    assert (dataset.splits["train"].objects.labels.tolist(), dataset.problems.counts) == ([0, 1], {})
    assert list(map(len, load(tmp_path, with_validation=True).splits.values())) == [1, 1]


@pytest.mark.parametrize(
    ("annotation", "problem"),
    [
        ({"bbox": [5, 25, 40, 30], "attributes": {"rotation": 270.0}}, "rotated_box"),
        ({"bbox": [0.1, 0.25, 0.3, 0.5], "area": 0.15}, "fractional_box"),
        (
            {"bbox": [0.1, 0.25, 0.3, 0.5], "segmentation": [[0.1, 0.25, 0.4, 0.25, 0.4, 0.75, 0.1, 0.75]]},
            "fractional_box",
        ),
        ({"bbox": [10, 20, 40, 60], "bbox_mode": "BoxMode.XYXY_ABS", "area": None}, "corner_box"),
        ({"bbox": [10, 20, 40, 60]}, "corner_box"),
        ({"bbox_mode": 1, "attributes": {"rotation": 0.0}}, None),
    ],
)
def test_coco_boxes_are_read_as_the_file_settles_them(tmp_path, annotation, problem):
    dataset = load(write_coco(tmp_path, annotations=[annotation]))
    objects = dataset.splits["train"].objects
    np.testing.assert_allclose(np.c_[objects.boxes, objects.areas], [[*BOX, 1200]])
    assert dataset.problems.counts == ({problem: 1} if problem else {})


@pytest.mark.parametrize(("area", "pixels", "problem"), [(1100, 1100, "cut_hole"), (1200, 1200, "filled_hole")])
def test_a_hole_is_cut_where_the_area_leaves_it_out(tmp_path, area, pixels, problem):
    dataset = load(write_coco(tmp_path, annotations=[{"segmentation": [INNER, OUTER], "area": area}]))
    assert (mask_of(dataset.splits["train"], 0).sum(), dataset.problems.counts) == (pixels, {problem: 1})


POLYGON = "0 0.1 0.25 0.4 0.25 0.4 0.75 0.1 0.75"


@pytest.mark.parametrize(
    ("row", "masks", "problem"),
    [
        (f"{ROW} 0.87", False, "extra_columns"),
        (f"{ROW} 17", False, "extra_columns"),
        (f"{ROW} 0.87 1", False, "extra_columns"),
        (f"{ROW} 17 0.87", False, "extra_columns"),
        (f"{ROW} 0.2 0.3 2 0 0 0", False, "keypoints"),
        (f"{ROW} 0.2 0.3 1", False, "keypoints"),
        (f"{ROW} 0.2 0.3 0.9 0.3 0.4 0.8 0.3 0.6 0.7", False, "keypoints"),
        (f"{POLYGON} 0.87", True, "extra_columns"),
        (f"{POLYGON} 0.87 17", True, "extra_columns"),
        (f"{ROW}\n{ROW}", False, "duplicate"),
        (f"{POLYGON}\n{POLYGON}", True, "duplicate"),
    ],
)
def test_yolo_rows_with_more_than_the_geometry(tmp_path, row, masks, problem):
    dataset = load(write_yolo(tmp_path, row))
    np.testing.assert_allclose(dataset.splits["train"].objects.boxes, [BOX])
    assert (dataset.splits["train"].objects.has_mask.tolist(), dataset.problems.counts) == ([masks], {problem: 1})


def test_yolo_rows_of_which_only_some_have_a_track_id(tmp_path):
    dataset = load(write_yolo(tmp_path, f"{ROW} 0.87 3\n0 0.5 0.5 0.2 0.25 0.4"))
    np.testing.assert_allclose(dataset.splits["train"].objects.boxes, [BOX, [40, 30, 20, 20]])


@pytest.mark.parametrize(
    ("rows", "problems"),
    [
        ("0 0.1 0.5 0.9 0.5 0.5 1", {}),
        ("0 0.4 0.4 0.5 0.4 0.5 0.5 0.4 0.5\n0 0.3 0.3 0.4 0.3 0.4 0.4 0.3 0.4", {}),
        (f"{ROW} 0.2 0.3 0.3 0.6\n{ROW} 0.2 0.4 0.3 0.7", {"keypoints_or_polygon": 2}),
    ],
)
def test_yolo_polygons_stay_polygons(tmp_path, rows, problems):
    dataset = load(write_yolo(tmp_path, rows))
    assert dataset.splits["train"].objects.has_mask.tolist() == [True] * len(rows.splitlines())
    assert dataset.problems.counts == problems


@pytest.mark.parametrize(
    ("geometry", "pixels"),
    [
        (
            "<polygon>"
            + "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in np.reshape(OUTER, (4, 2)))
            + "</polygon>",
            1200,
        ),
        ("<robndbox><cx>25</cx><cy>40</cy><w>40</w><h>30</h><angle>1.5707963268</angle></robndbox>", 0),
        (
            "<bndbox><xmin>5</xmin><ymin>25</ymin><xmax>45</xmax><ymax>55</ymax></bndbox>"
            "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
            0,
        ),
    ],
    ids=["points", "roLabelImg", "CVAT"],
)
def test_voc_polygons_and_rotations(tmp_path, geometry, pixels):
    write_text(
        write_voc(tmp_path) / "Annotations/1.xml", f"<annotation><object><name>a</name>{geometry}</object></annotation>"
    )
    split = load(tmp_path).splits["train"]
    np.testing.assert_allclose(split.objects.boxes, [BOX])
    assert mask_of(split, 0).sum() == pixels


def test_voc_in_capitals_and_with_a_point(tmp_path):
    box = "<BndBox><XMin>10</XMin><YMin>20</YMin><XMax>40</XMax><YMax>60</YMax></BndBox>"
    objects = "".join(f"<Object><Name>a</Name>{shape}</Object>" for shape in (box, "<point><x>1</x><y>2</y></point>"))
    write_text(write_voc(tmp_path) / "Annotations/1.xml", f"<Annotation>{objects}</Annotation>")
    dataset = load(tmp_path)
    assert dataset.splits["train"].objects.boxes.tolist() == [BOX]
    assert dataset.problems.examples["unsupported_shape"] == ["1, object 2 (point)"]


@pytest.mark.parametrize("name", ["coco", "voc", "labelme", "csv", "masks"])
def test_images_without_annotations_are_named(tmp_path, name):
    write_image(export(tmp_path, name) / "images/new.jpg")
    dataset = load(tmp_path)
    assert (len(dataset.splits["train"]), dataset.problems.examples["unannotated_image"]) == (3, ["images/new.jpg"])


@pytest.mark.parametrize(
    ("settings", "held"), [("train = data/train.txt\r\nvalid=data/test.txt\r\nbackup = backup/", "val"), (None, "test")]
)
def test_darknets_lists_divide_the_images(tmp_path, settings, held):
    for stem, listed_in in (("a", "train"), ("b", "test")):
        write_image(tmp_path / f"obj/{stem}.jpg")
        write_text(tmp_path / f"obj/{stem}.txt", ROW)
        write_text(tmp_path / f"{listed_in}.txt", f"/content/darknet/data/obj/{stem}.jpg\n")
    write_text(tmp_path / "pets.names", "cat")
    if settings:
        write_text(tmp_path / "pets.data", settings)
    assert files(load(tmp_path)) == {"train": ["obj/a.jpg"], held: ["obj/b.jpg"]}


def test_two_darknet_tasks_are_both_read_and_differing_classes_are_named(tmp_path):
    for task, name in (("one", "cat"), ("two", "dog")):
        write_image(tmp_path / task / "obj_train_data/0.jpg")
        write_text(tmp_path / task / "obj_train_data/0.txt", ROW)
        write_text(tmp_path / task / "train.txt", "data/obj_train_data/0.jpg")
        write_text(tmp_path / task / "obj.names", name)
    dataset = load(tmp_path)
    assert files(dataset) == {"train": ["one/obj_train_data/0.jpg", "two/obj_train_data/0.jpg"]}
    assert dataset.problems.examples == {"other_class_list": ["two/obj.names, unlike one/obj.names"]}


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("trainingset/a.json", "train"),
        ("TestData", "test"),
        ("myValImages", "val"),
        ("eval", "val"),
        ("testA", "test"),
        ("dev", "val"),
        ("test-dev2017", "test"),
        ("train/eval.json", "train"),
        ("latest/contest/interval/trainval.json", None),
    ],
)
def test_split_names(path, split):
    assert split_named_in(path) == split


@pytest.mark.parametrize("name", ["coco", "yolo", "voc", "labelme", "cvat_polygons", "csv", "masks"])
@pytest.mark.parametrize(
    ("lists", "held"),
    [
        ({"train.txt": "a\r\nc", "val.txt": "\nb\n"}, "val"),
        ({"ImageSets/Segmentation/trainval.txt": "a\nc", "ImageSets/Main/test.txt": "b"}, "test"),
        ({"test.txt": "C:\\set\\images\\b.jpg"}, "test"),
    ],
)
def test_lists_of_names_divide_any_format(tmp_path, name, lists, held):
    for file, text in lists.items():
        write_text(tmp_path / file, text)
    dataset = load(export(tmp_path, name))
    assert files(dataset) == {"train": ["images/a.jpg", "images/c.jpg"], held: ["images/b.jpg"]}
    assert [split.objects.images.tolist() for split in dataset.splits.values()] == [[0, 0], [0]]


def test_a_folder_without_a_splits_name_only_trains_and_is_questioned_if_it_may_be_a_test(tmp_path):
    for folder in ("train", "val_a", "val_b", "finaltestpics"):
        write_voc(tmp_path, folder, folder, folder)
    dataset = load(tmp_path)
    assert files(dataset)["val"] == ["val_a/val_a.jpg", "val_b/val_b.jpg"]
    assert dataset.problems.examples == {"foreign_image": ["finaltestpics/finaltestpics.jpg"]}


def test_a_training_image_that_is_in_another_split_too_is_named(tmp_path):
    write_json(write_coco(tmp_path, images=[{}, {}]) / "test.json", coco())
    assert load(tmp_path).problems.examples == {"in_two_splits": ["images/1.jpg"]}


def test_the_folder_around_a_zips_content_names_no_split(tmp_path):
    write_coco(write_coco(tmp_path / "set/test_project"), file="val.json", folder="val")
    assert files(load(shutil.make_archive("set", "zip", "set"))) == {"train": ["images/1.jpg"], "val": ["val/1.jpg"]}


def test_no_remedy_trains_on_a_test_split(tmp_path):
    for folder in ("finaltestpics", "learning"):
        write_coco(tmp_path, file=f"{folder}/a.json", folder=folder)
    assert list(map(files, remedies(tmp_path))) == [{"train": ["learning/1.jpg"], "test": ["finaltestpics/1.jpg"]}]


def test_a_test_split_never_stands_in_for_an_empty_training_split(tmp_path):
    write_coco(tmp_path, coco([], []), "train.json")
    dataset = load(write_coco(tmp_path, file="test.json"))
    with pytest.raises(UserError, match="no training split"):
        dataset.require_trainable(masks=False)


@pytest.mark.parametrize("name", ["coco", "cvat_polygons", "via_2"])
def test_two_exported_tasks_are_offered_together(tmp_path, name):
    for task in ("task (1)", "tâche, 2"):
        export(tmp_path / task, name)
    together, *single = (files(dataset)["train"] for dataset in remedies(tmp_path))
    assert single == [[f"{task}/images/{stem}.jpg" for stem in "abc"] for task in ("task (1)", "tâche, 2")]
    assert [file.partition(": ")[2] for file in together] == single[0] + single[1]


@pytest.mark.parametrize("name", ["coco", "yolo", "voc", "labelme", "via_2", "csv", "masks"])
def test_previews_plots_and_notes_do_not_compete(tmp_path, name):
    expected = load(export(tmp_path, name))
    for folder in ("AnnotationsVisualization", "train_previews", "runs/detect/val"):
        shutil.copytree(tmp_path / "images", tmp_path / folder, ignore=shutil.ignore_patterns("*.json"))
    for plot in ("results.png", "runs/detect/train/confusion_matrix.png"):
        write_image(tmp_path / plot)
    write_json(tmp_path / "notes.json", {"categories": [{"id": 0, "name": "cat"}], "info": {}})
    write_text(tmp_path / "runs/detect/train/results.csv", "epoch,train/box_loss\n1,0.5")
    dataset = load(tmp_path)
    assert (files(dataset), dataset.problems.counts) == (files(expected), expected.problems.counts)


def test_a_class_list_without_label_files_does_not_compete(tmp_path):
    write_text(write_voc(tmp_path) / "classes.txt", "cat")
    assert load(tmp_path).splits["train"].counts()["instances"] == 1


def test_a_mask_never_stands_in_for_a_missing_image(tmp_path):
    (export(export(tmp_path, "coco"), "masks") / "images/b.jpg").unlink()
    shutil.rmtree(tmp_path / "masks/cat")
    assert load(tmp_path).problems.examples["missing_image"] == ["b.jpg (not found)"]


def test_one_file_for_the_images_of_several_split_folders(tmp_path):
    write_text(tmp_path / "annotations.json", json.dumps(coco(images=[{}] * 3)))
    expected = ["data/train_images/1.jpg", "data/train_images/2.jpg", "data/val_images/3.jpg"]
    for file in expected:
        write_image(tmp_path / file)
    dataset = load(tmp_path)
    assert files(dataset) == {"train": expected[:2], "val": expected[2:]}
    assert dataset.problems.examples == {"split_by_folder": expected[2:]}


@pytest.mark.parametrize(
    ("written", "on_disk"),
    [
        ("images/caf%C3%A9%201.jpg", "café 1.jpg"),
        ("https://example.com/set/a+1.jpg?signature=x/y", "a 1.jpg"),
        ("a 1.jpg", "a%201.jpg"),
        ("/data/upload/1/0badcafe-a.jpg", "0badcafe-a.jpg"),
    ],
)
def test_names_written_as_urls(tmp_path, written, on_disk):
    write_coco(tmp_path, images=[{"file_name": written}])
    (tmp_path / "images/1.jpg").rename(tmp_path / "images" / on_disk)
    assert files(load(tmp_path)) == {"train": [f"images/{on_disk}"]}


def test_an_image_that_has_only_a_url(tmp_path):
    write_coco(tmp_path, images=[{"file_name": None, "coco_url": "https://example.com/train2017/1.jpg"}])
    assert files(load(tmp_path)) == {"train": ["images/1.jpg"]}


@pytest.mark.parametrize("mask", ["masks/a.tif", "masks/other.png", "a_mask.png"])
def test_masks_that_are_not_read_are_named(tmp_path, mask):
    for file in ("a.png", mask):
        write_image(tmp_path / file)
    with pytest.raises(UserError, match=f"{mask} is not read as a mask"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("val.json", " \n", "val.json is empty"),
        ("val.json", '// by hand\n{"images": []}', "val.json begins with a comment"),
        ("val.json", '{"url": "a://b",\n"x": 1 // by hand\n}', "val.json is not valid JSON: line 2 has a comment"),
        ("x.json", '[{"image_id": 1, "score": 1}]', "x.json has a model's detections"),
        ("val.json", "{'images': []}", "val.json is not valid JSON"),
        ("val.json", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (
            "x.json",
            '[{"image": "1.jpg", "annotations": [{"coordinates": {"x": 1}}]}]',
            "x.json is in the format CreateML",
        ),
        ("x.json", '{"items": [{"annotations": []}]}', "x.json is in the format Datumaro"),
        ("x.xml", '<annotations><track id="0"/></annotations>', "x.xml is in the format CVAT for video"),
        ("x.tfrecord", "", "x.tfrecord is in the format TFRecord"),
        ("labels.csv", "a,b\n1,2", "labels.csv has no header such as filename,class"),
    ],
)
def test_a_file_that_is_not_read_is_named_alone_or_beside_others(tmp_path, file, text, cause):
    write_text(tmp_path / file, text)
    with pytest.raises(UserError, match=cause):
        load(tmp_path)
    assert cause in load(write_coco(tmp_path, file="train.json")).problems.examples["unread_file"][0]


@pytest.mark.parametrize(("row", "cause"), [(ROW, "labels has YOLO labels, but no class list"), ("Car 0 0", "KITTI")])
def test_text_labels_without_a_class_list_are_named(tmp_path, row, cause):
    (write_yolo(tmp_path, row) / "data.yaml").unlink()
    with pytest.raises(UserError, match=cause):
        load(tmp_path)


@pytest.mark.parametrize(
    ("folder", "objects", "problem"),
    [
        ("label", 1, "misnamed_labels"),
        ("lables", 0, "unused_labels"),
    ],
)
def test_labels_in_a_misnamed_folder_are_used_or_named(tmp_path, folder, objects, problem):
    (write_yolo(tmp_path) / "labels/1.txt").unlink()
    write_text(tmp_path / folder / "1.txt", ROW)
    dataset = load(tmp_path)
    assert dataset.splits["train"].counts()["instances"] == objects
    assert dataset.problems.examples[problem][0].startswith(folder)


@pytest.mark.parametrize(("used", "classes", "ids"), [(1, ("cat",), [1]), (0, ("_background_", "cat"), [0, 1])])
def test_an_empty_background_is_no_class(tmp_path, used, classes, ids):
    categories = [{"id": 0, "name": "_background_"}, {"id": 1, "name": "cat"}]
    dataset = load(write_coco(tmp_path, annotations=[{"category_id": used}], categories=categories))
    assert (dataset.classes, dataset.category_ids, dataset.splits["train"].objects.labels.tolist()) == (
        classes,
        ids,
        [0],
    )


@pytest.mark.parametrize("file", sorted(EXPERIMENTS.glob("*.yaml")), ids=lambda file: file.stem)
def test_every_experiment_pairs_sides_unasked(file):
    assert {"augment.flip", "augment.flip_pairs"} <= compose([f"+experiment={file.stem}"]).auto_keys
