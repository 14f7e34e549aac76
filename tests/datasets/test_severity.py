"""Each refusal names settings, and each of them, typed as it is printed, gives the right reading."""

import json
import re

import numpy as np
import pytest
from PIL import Image, ImageFilter

from detfit.datasets.problem_kinds import CLASS_MASKS, KINDS, Severity
from detfit.errors import UserError
from detfit.runs.migrations import ADDED_KEYS
from harness import TINY, run
from tests.datasets import exports
from tests.datasets.exports import objects_by_image, write_json, write_png
from tests.datasets.test_coco import square_rle
from tests.datasets.test_formats import LS_BOX, VIA_BOX, two_objects
from tests.datasets.test_layouts import ROW, write_voc, write_yolo
from tests.helpers import load, write_coco, write_image, write_text

BOX, CORNER = [10, 20, 30, 40], [90, 70, 10, 10]
CAT = [("cat", BOX)]


def half_labelled(root):
    for stem in "23":
        write_image(root / f"images/{stem}.jpg")
    write_yolo(root)


def misplaced_labels(root):
    write_image(write_yolo(root) / "images/2.jpg")
    write_text(root / "more/2.txt", ROW)


def two_class_lists(root):
    for task, name in (("one", "cat"), ("two", "dog")):
        write_image(root / task / "0.jpg")
        write_text(root / task / "0.txt", ROW)
        write_text(root / task / "obj.names", name)


def two_annotators(root):
    write_voc(write_voc(root, folder="first"), folder="second")
    write_text(file := root / "second/1.xml", file.read_text().replace("<xmin>10", "<xmin>12"))


def unmatched_images(root):
    task = exports.label_studio_task([LS_BOX | {"rectanglelabels": ["cat"]}])
    write_json(root / "export.json", [task | {"data": {"before": "a.jpg", "after": "b.jpg"}}])
    for name in ("a.jpg", "b.jpg"):
        write_image(root / name)


def numbered(root):
    for stem, names in (("a", ["cow-1", "cow-2", "dog_1"]), ("b", ["cow-1"])):
        shapes = [
            {"label": name, "shape_type": "rectangle", "points": [[n, 0], [9, 9]]} for n, name in enumerate(names)
        ]
        write_json(root / f"{stem}.json", exports.labelme_file(shapes, f"{stem}.jpg"))
        write_image(root / f"{stem}.jpg")


def via(*attributes_by_image):
    def write(root):
        images = {}
        for number, own in enumerate(attributes_by_image):
            write_image(root / f"{number}.jpg")
            regions = [{"shape_attributes": VIA_BOX, "region_attributes": attributes} for attributes in own]
            images[str(number)] = {"filename": f"{number}.jpg", "regions": regions}
        write_json(root / "via.json", images)

    return write


def table(text):
    def write(root):
        write_image(root / "a.jpg")
        write_text(root / "boxes.csv", text)

    return write


def boxes(*written):
    return lambda root: write_coco(root, annotations=[{"bbox": box, "area": None} for box in written])


def mask(values):
    def write(root):
        write_image(root / "images/a.jpg")
        write_png(root / "masks/a.png", values)

    return write


def cvats_mask(root):
    painted = {"segmentation": square_rle(False), "iscrowd": 1, "attributes": {"occluded": False}}
    write_coco(root, annotations=[painted, *({"bbox": [n, 0, 5, 5]} for n in range(30))])


SMOOTHED = np.asarray(Image.fromarray(two_objects(0, 255, 0)).filter(ImageFilter.GaussianBlur(1)))
SMALL = [("cat", [n, 0, 5, 5]) for n in range(30)]
# For each kind: the dataset, and its objects after the repair and with the problem ignored. None is not compared.
CASES = [
    ("unlabelled_images", half_labelled, [CAT], [CAT, [], []]),
    ("unused_labels", misplaced_labels, [CAT], [CAT, []]),
    ("other_class_list", two_class_lists, None, [CAT, CAT]),
    ("conflicting_records", two_annotators, None, [[*CAT, ("cat", [12, 20, 28, 40])]]),
    ("unmatched_images", unmatched_images, None, [CAT]),
    (
        "numbered_classes",
        numbered,
        [[("cow", [0, 0, 9, 9]), ("cow", [1, 0, 8, 9]), ("dog", [2, 0, 7, 9])], [("cow", [0, 0, 9, 9])]],
        [[("cow-1", [0, 0, 9, 9]), ("cow-2", [1, 0, 8, 9]), ("dog_1", [2, 0, 7, 9])], [("cow-1", [0, 0, 9, 9])]],
    ),
    ("guessed_class", via([{"animal": "cat", "pose": "sitting"}]), None, [CAT]),
    ("lost_objects", via([{"name": "cat"}], [{}], [{}]), [CAT], [CAT, [], []]),
    ("mostly_crowd", cvats_mask, None, [SMALL]),
    (
        "keypoints_or_polygon",
        lambda root: write_yolo(root, f"{ROW} 0.2 0.3 0.3 0.6\n0 0.25 0.5 0.2 0.5 0.2 0.4 0.3 0.7"),
        [[*CAT, ("cat", [15, 20, 20, 40])]],
        [[("cat", [20, 24, 10, 24]), ("cat", [20, 32, 10, 24])]],
    ),
    (
        "angle_column",
        table("file,class,cx,cy,w,h,angle\na.jpg,cat,25,40,40,30,90"),
        [CAT],
        [[("cat", [5, 25, 40, 30])]],
    ),
    (
        "corners_or_sides",
        boxes([50, 40, 90, 70], [60, 10, 95, 30], [10, 20, 40, 60], [1, 2, 11, 22], [3, 4, 13, 24]),
        [
            [
                ("cat", [50, 40, 40, 30]),
                ("cat", [60, 10, 35, 20]),
                *CAT,
                ("cat", [1, 2, 10, 20]),
                ("cat", [3, 4, 10, 20]),
            ]
        ],
        None,
    ),
    (
        "centres_or_corners",
        boxes([80, 60, 38, 30], [85, 20, 28, 10], [25, 40, 30, 40], [20, 20, 10, 10]),
        [[("cat", [61, 45, 38, 30]), ("cat", [71, 15, 28, 10]), *CAT, ("cat", [15, 15, 10, 10])]],
        None,
    ),
    ("mostly_tiny", boxes([50, 20, 0.3, 0.4], [60, 20, 0.3, 0.4], [70, 20, 0.3, 0.4], BOX), None, None),
    (
        "mostly_clipped",
        boxes([300, 20, 30, 40], [10, 200, 30, 40], [90, 70, 50, 40], BOX),
        None,
        [[("cat", CORNER), *CAT]],
    ),
    (
        "separate_regions",
        mask(two_objects(0, 255, 255)),
        [[("object", BOX), ("object", CORNER)]],
        [[("object", [10, 20, 90, 60])]],
    ),
    ("smoothed_mask", mask(SMOOTHED), [[("object", BOX)]], None),
]


@pytest.mark.parametrize(("kind", "write", "repaired", "ignored"), CASES, ids=[case[0] for case in CASES])
def test_a_refusal_names_settings_that_settle_it(tmp_path, kind, write, repaired, ignored):
    write(tmp_path)
    with pytest.raises(UserError) as caught:
        load(tmp_path).problems.raise_refusals()
    expected = {f"data.repair=[{kind}]": repaired} if repaired else {}
    expected[f"data.ignore_problems=[{kind}]"] = ignored
    assert re.findall(r"data\.(?:repair|ignore_problems)=\S+", str(caught.value)) == list(expected)
    for setting, objects in expected.items():
        dataset = load(tmp_path, setting)
        dataset.problems.raise_refusals()
        assert objects is None or objects_by_image(dataset) == objects


def test_every_refusal_has_a_case_and_none_stops_a_stored_run():
    refused = {name for name, kind in KINDS.items() if kind.severity is Severity.REFUSED}
    refused -= CLASS_MASKS.keys()  # in test_class_mask_values.py; the oldest runs had none
    elsewhere = {"wrong_scaling", "sided_classes"}  # in test_deep_images.py and test_layouts.py
    assert refused == {case[0] for case in CASES} | elsewhere
    assert refused <= set(ADDED_KEYS["data.ignore_problems"]) <= {name for name in KINDS if KINDS[name].ignore}


@pytest.mark.parametrize(
    ("write", "setting", "objects"),
    [
        (via([{"pose": "sitting", "Animal": "cat"}]), "data.class_field=animal", [CAT]),
        (
            table("file;x;y;w;h;种类\na.jpg;10;20;30;40;cat\na.jpg;90;70;10;10;dog\na.jpg;0;0;5;5;cat"),
            "data.class_field='种类'",
            [[*CAT, ("dog", CORNER), SMALL[0]]],
        ),
        (cvats_mask, "data.crowd_as_objects=true", [[*CAT, *SMALL]]),
        (two_annotators, "data.train.annotations=first", [CAT]),
    ],
)
def test_the_other_settings_that_refusals_name(tmp_path, write, setting, objects):
    write(tmp_path)
    with pytest.raises(UserError, match=setting.partition("=")[0]):
        load(tmp_path).problems.raise_refusals()
    dataset = load(tmp_path, setting)
    dataset.problems.raise_refusals()
    assert objects_by_image(dataset) == objects


@pytest.mark.parametrize(
    ("write", "then", "now"),
    [
        (boxes([40, 60, -30, -40], CORNER), [[("cat", CORNER)]], [[*CAT, ("cat", CORNER)]]),
        (boxes(BOX, BOX), [[*CAT, *CAT]], [CAT]),
        (lambda root: write_voc(write_voc(root, folder="a"), folder="b"), [CAT, CAT], [CAT]),
        (via([{"name": "cat"}], [{"name": "Cat"}]), [CAT, [("Cat", BOX)]], [CAT, CAT]),
        (mask(two_objects(255, 0, 255)), [[("object", [0, 0, 100, 80])]], [[("object", BOX)]]),
        (
            table("file,x1,y1,x2,y2,x3,y3,x4,y4,class\na.jpg,10,25,35,20,40,55,15,60,cat"),
            [[("cat", [10, 20, 25, 5])]],
            [CAT],
        ),
    ],
)
def test_a_stored_run_reads_its_data_as_it_did(tmp_path, write, then, now):
    write(tmp_path)
    migrated = f"data.ignore_problems=[{','.join(ADDED_KEYS['data.ignore_problems'])}]"
    assert (objects_by_image(load(tmp_path, migrated)), objects_by_image(load(tmp_path))) == (then, now)


def test_a_remedy_keeps_what_is_set_and_an_unknown_kind_is_refused(tmp_path):
    half_labelled(tmp_path)
    with pytest.raises(UserError, match=r"data.repair=\[smoothed_mask,unlabelled_images\]"):
        load(tmp_path, "data.repair=smoothed_mask").problems.raise_refusals()
    with pytest.raises(UserError, match=r"data.repair cannot take mostly_tiny. Choose from angle_column"):
        load(tmp_path, "data.repair=[mostly_tiny]")


def test_boxes_that_only_overhang_or_could_be_corners_by_chance_are_not_refused(tmp_path):
    boxes(*([number, 3, 102 - number, 80] for number in range(25)))(tmp_path)
    assert load(tmp_path).problems.counts == {"clipped_box": 25}


def test_check_shows_what_train_and_convert_refuse(tmp_path):
    half_labelled(tmp_path / "set")
    for command in (("train", *TINY), ("convert", "to=coco", "output=out"), ("check", "output=check.json")):
        assert "data.repair=[unlabelled_images]" in run(*command, "data.root=set", expect=2).output
    report = json.loads((tmp_path / "check.json").read_text())
    assert report["splits"] == {"train": {"images": 3, "instances": 1, "negatives": 2}}
    assert [(row["kind"], row["severity"]) for row in report["problems"]] == [("unlabelled_images", "refused")]
