"""COCO files as people really export them, each with the right value asserted."""

import json
import unicodedata

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from detfit.datasets.coco_json import truth_rows, with_user_ids
from detfit.errors import UserError
from detfit.loading.augment import TransformParams
from detfit.loading.samples import SampleReader
from tests.helpers import coco, load, write_coco, write_image, write_text

SQUARE = [[10, 20, 40, 20, 40, 60, 10, 60]]


def square_rle(compressed):
    pixels = np.zeros((80, 100), np.uint8, order="F")
    pixels[20:60, 10:40] = 1
    counts = coco_mask.encode(pixels)["counts"].decode() if compressed else [820, *[40, 40] * 29, 40, 4820]
    return {"size": [80, 100], "counts": counts}


def only_split(root, *overrides):
    dataset = load(root, *overrides)
    return dataset.splits["train"], dataset.problems.counts


@pytest.mark.parametrize("segmentation", [SQUARE, SQUARE[0], square_rle(True), square_rle(False)])
def test_every_form_of_mask_gives_the_same_pixels_box_and_area(tmp_path, segmentation):
    write_coco(tmp_path, annotations=[{"segmentation": segmentation, "bbox": None, "area": None, "iscrowd": None}])
    split, problems = only_split(tmp_path)
    assert (split.objects.boxes.tolist(), split.objects.areas.tolist()) == ([[10, 20, 30, 40]], [1200])
    assert problems == {"derived_box": 1}
    (mask,) = SampleReader(split, True, masks=True).target(0, TransformParams((80, 100), (80, 100))).instances().masks
    assert mask.sum() == mask[20:60, 10:40].sum() == 1200


def test_classes_are_matched_by_name_and_each_split_keeps_its_ids(tmp_path):
    train = [{"id": 0, "name": "cat"}, {"id": 90, "name": "dog"}]
    val = [{"id": 1, "name": "dog"}, {"id": 7, "name": "cat"}]
    write_coco(tmp_path, coco([{"category_id": 0}, {"category_id": 90}], categories=train), "train/a.json", "train")
    write_coco(tmp_path, coco([{"category_id": 1}], categories=val), "valid/a.json", "valid")
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.category_ids) == (("cat", "dog"), [0, 90])
    assert dataset.splits["val"].objects.labels.tolist() == [1]
    rows = with_user_ids([{"image_id": 0, "category_id": label} for label in (0, 1)], dataset.splits["val"])
    assert rows == [{"image_id": 1, "category_id": 7}, {"image_id": 1, "category_id": 1}]


@pytest.mark.parametrize(
    ("parent", "used", "classes", "ids"),
    [("pets", 1, ("cat",), [1]), ("cat", 1, ("cat",), [1]), ("pets", 0, ("pets", "cat"), [0, 1])],
)
def test_roboflows_parent_category_is_dropped_unless_it_is_used(tmp_path, parent, used, classes, ids):
    categories = [{"id": 0, "name": parent, "supercategory": "none"}, {"id": 1, "name": "cat", "supercategory": parent}]
    dataset = load(write_coco(tmp_path, annotations=[{"category_id": used}], categories=categories))
    assert (dataset.classes, dataset.category_ids) == (classes, ids)


@pytest.mark.parametrize(("written", "crowd"), [(0.0, False), (1.0, True), (False, False), ("1", True)])
def test_iscrowd_in_any_spelling(tmp_path, written, crowd):
    assert only_split(write_coco(tmp_path, annotations=[{"iscrowd": written}]))[0].objects.crowd.tolist() == [crowd]


def test_ids_as_strings_zero_and_duplicates(tmp_path):
    annotations = [
        {"id": 0, "image_id": "1", "category_id": "1"},
        {"id": 0, "image_id": "b"},
        {"id": 0, "image_id": 1.0},
    ]
    split, problems = only_split(write_coco(tmp_path, annotations=annotations, images=[{"id": 1}, {"id": "b"}]))
    assert [row["image_id"] for row in with_user_ids(truth_rows(split, False), split)] == [1, "b"]
    assert problems == {"duplicate_annotation": 1}


@pytest.mark.parametrize("size", [None, -1, 0])
def test_missing_sizes_are_read_from_the_file(tmp_path, size):
    split, problems = only_split(write_coco(tmp_path, images=[{"width": size, "height": size}]))
    assert (split.size(0), problems) == ((80, 100), {"derived_size": 1})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encodings_line_ends_scripts_and_numbers_as_strings(tmp_path, encoding):
    annotation = {
        "bbox": ["10", "20.0", "30", "4e1"],
        "area": "1200",
        "iscrowd": "0",
        "segmentation": [list(map(str, SQUARE[0]))],
    }
    image = {"file_name": "café 猫.jpg", "width": "100", "height": "80"}
    content = coco([annotation], [image], [{"id": "1", "name": unicodedata.normalize("NFD", "é猫")}])
    write_text(
        tmp_path / "a.json",
        "\r\n\r\n" + json.dumps(content, ensure_ascii=False, indent=1).replace("\n", "\r\n"),
        encoding,
    )
    write_image(tmp_path / unicodedata.normalize("NFD", "café 猫.jpg"))
    dataset = load(tmp_path)
    assert dataset.classes == ("é猫",)
    assert truth_rows(dataset.splits["train"], True) == [
        {"image_id": 0, "category_id": 0, "bbox": [10, 20, 30, 40], "area": 1200, "iscrowd": 0, "segmentation": SQUARE}
    ]


@pytest.mark.parametrize(
    "written", [r"images\1.jpg", r"C:\Users\a\1.jpg", "/home/b/set/1.jpg", r"..\..\x\1.jpg", "1.JPG", "1.png"]
)
def test_paths_from_elsewhere_are_found_under_the_root(tmp_path, written):
    split, problems = only_split(write_coco(tmp_path, images=[{"file_name": written}]))
    assert (split.path(0), problems) == (tmp_path / "images/1.jpg", {"relocated_image": 1})


def test_an_ambiguous_name_is_named_and_a_folder_in_the_path_settles_it(tmp_path):
    for folder in "ab":
        write_image(tmp_path / folder / "x.jpg")
    dataset = load(write_coco(tmp_path, images=[{}, {"file_name": "x.jpg"}, {"file_name": r"D:\b\x.jpg"}]))
    assert dataset.problems.examples["missing_image"] == ["x.jpg (could be a/x.jpg or b/x.jpg)"]
    assert dataset.splits["train"].path(1) == tmp_path / "b/x.jpg"


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path):
    for split in ("train", "val"):
        write_coco(tmp_path, coco(images=[{}, {}, {}]), f"annotations/instances_{split}.json", split)
    (tmp_path / "train/2.jpg").unlink()
    dataset = load(tmp_path)
    assert [dataset.splits["train"].name(position) for position in range(2)] == ["train/1.jpg", "train/3.jpg"]
    assert dataset.problems.counts == {"missing_image": 1}
    with pytest.raises(UserError, match=r"1 of 6 images are missing or unreadable: 2\.jpg \(not found\)"):
        load(tmp_path, "data.max_unreadable=0")


@pytest.mark.parametrize(
    ("annotation", "boxes", "problems"),
    [
        ({"bbox": [10, 20, 0, 40]}, [], {"empty_box": 1}),
        ({"bbox": [40, 60, -30, -40]}, [[10, 20, 30, 40]], {"negative_extent": 1}),
        ({"bbox": [10, 60, 30, -40], "area": -1200}, [[10, 20, 30, 40]], {"negative_extent": 1}),
        ({"bbox": [200, 20, 30, 40]}, [], {"empty_box": 1}),
        ({"bbox": [float("nan"), 20, 30, 40]}, [], {"empty_box": 1}),
        ({"bbox": [-10, 60, 50, 40]}, [[0, 60, 40, 20]], {"clipped_box": 1}),
        ({"bbox": [70, 20, 30.2, 40]}, [[70, 20, 30.2, 40]], {}),
        ({"segmentation": [[1, 2, 3, 4], *SQUARE]}, [[10, 20, 30, 40]], {"bad_polygon": 1}),
        ({"segmentation": [[1, 2, 3, 4, 1e15, 5]]}, [[10, 20, 30, 40]], {"bad_polygon": 1}),
        ({"segmentation": {"size": [80, 100], "counts": "zzzz"}}, [[10, 20, 30, 40]], {"bad_rle": 1}),
        ({"segmentation": {"size": [80, 100], "counts": [5, 99999]}}, [[10, 20, 30, 40]], {"bad_rle": 1}),
        ({"segmentation": SQUARE, "bbox": [25, 40, 30, 40]}, [[10, 20, 30, 40]], {"recomputed_box": 1}),
        ({"segmentation": SQUARE, "bbox": [0, 0, 0, 0]}, [[10, 20, 30, 40]], {"recomputed_box": 1}),
        ({"segmentation": SQUARE, "bbox": [11, 20, 30, 40]}, [[11, 20, 30, 40]], {}),
        ({"image_id": 99}, [], {"orphan_annotation": 1, "missing_labels": 1}),
    ],
)
def test_bad_geometry_is_repaired_and_counted_without_touching_the_file(tmp_path, annotation, boxes, problems):
    before = (write_coco(tmp_path, annotations=[annotation]) / "annotations.json").read_bytes()
    split, found = only_split(tmp_path)
    assert (split.objects.boxes.tolist(), found) == (boxes, problems)
    assert (tmp_path / "annotations.json").read_bytes() == before


def test_an_object_without_a_mask_keeps_its_box_and_no_masks_at_all_names_coco_det(tmp_path):
    split, problems = only_split(
        write_coco(tmp_path / "some", annotations=[{"segmentation": SQUARE}, {"segmentation": []}])
    )
    target = SampleReader(split, True, masks=True).target(0, TransformParams((80, 100), (80, 100)))
    assert (target.instances().masks.sum(dim=(1, 2)).tolist(), problems) == ([1200, 0], {"box_only": 1})
    with pytest.raises(UserError, match="coco_det"):
        load(write_coco(tmp_path / "none")).require_objects("train", masks=True)


def test_cvats_crowd_masks_never_make_a_silent_run_on_nothing(tmp_path):
    crowd = {"segmentation": square_rle(False), "iscrowd": 1}
    write_coco(tmp_path / "all", annotations=[crowd, crowd | {"bbox": [11, 20, 30, 40]}])
    with pytest.raises(UserError, match=r"data\.crowd_as_objects=true"):
        load(tmp_path / "all").require_objects("train", masks=True)
    assert only_split(tmp_path / "all", "data.crowd_as_objects=true")[0].counts()["instances"] == 2
    mixed = load(write_coco(tmp_path / "mixed", annotations=[crowd, {"segmentation": SQUARE}]))
    assert "data.crowd_as_objects=true" in mixed.problems.lines()[0]


@pytest.mark.parametrize(("objects", "cap"), [(100, 100), (101, 200), (510, 600)])
def test_the_detection_cap_follows_the_data(tmp_path, objects, cap):
    annotations = [{"bbox": [number / 10, 20, 30, 40]} for number in range(objects)]
    assert load(write_coco(tmp_path, annotations=annotations)).max_detections == cap


@pytest.mark.parametrize(
    ("records", "complaint"),
    [
        ({"annotations": [{"id": 8, "category_id": 5}]}, "annotation 8: category_id 5 is not among"),
        ({"annotations": [{}, {"bbox": [1, 2, 3]}]}, "annotation 2: bbox has 3 numbers"),
        ({"annotations": [{}, {"bbox": [1, 2, 3, "wide"]}]}, r"\$\.annotations\[1\]\.bbox\[3\]"),
        ({"images": [{}, {"id": 1}]}, "1.jpg and 2.jpg both have the image id 1"),
        ({"images": [{"width": 10**6, "height": 10**6}]}, "over the limit"),
        ({"categories": [{"id": 1, "name": "a"}, {"id": "1", "name": "b"}]}, "both have the id"),
    ],
)
def test_the_rest_is_refused_with_the_file_and_the_record(tmp_path, records, complaint):
    with pytest.raises(UserError, match=f"annotations.json.*{complaint}"):
        load(write_coco(tmp_path, **records))


def test_repairing_in_pieces_keeps_the_order_and_names_the_right_record(tmp_path, monkeypatch):
    monkeypatch.setattr("detfit.datasets.repair._OBJECTS_AT_ONCE", 2)
    monkeypatch.setattr("detfit.datasets.index._ROWS_AT_ONCE", 2)
    outlines = [[n, 20, 40, 20, 40, 60, *[n, 60] * n] for n in range(1, 6)]
    records = [{"image_id": 2 - n % 2, "bbox": None, "segmentation": [outline]} for n, outline in enumerate(outlines)]
    dataset = load(write_coco(tmp_path, annotations=[*records, {"bbox": [90, 0, 50, 9]}], images=[{}, {}]))
    objects = dataset.splits["train"].objects
    found = [[part.tolist() for part in objects.polygon_parts(row)] for row in range(6)]
    assert found == [[outlines[1]], [outlines[3]], [], [outlines[0]], [outlines[2]], [outlines[4]]]
    assert dataset.problems.examples["clipped_box"] == ["1.jpg, annotation 6"]


def test_nan_is_a_number_outside_strings_and_text_inside_them(tmp_path):
    name = 'a \\", NaN, Infinity]'
    write_coco(tmp_path, annotations=[{"area": float("-inf")}], categories=[{"id": 1, "name": name}])
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.splits["train"].objects.areas.tolist()) == ((name,), [1200])
