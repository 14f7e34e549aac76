"""Label Studio's three exports, of projects with several images, annotators and controls."""

import csv
import io
import json

import pytest

from detfit.errors import UserError
from tests.datasets.exports import objects_by_image, write_json
from tests.datasets.test_formats import BOX, LS_BOX
from tests.datasets.test_layouts import files
from tests.helpers import load, write_image, write_text

SIZES = {"original_width": 100, "original_height": 80}


def result(label, control="label", image="image", **more):
    value = LS_BOX | ({"rectanglelabels": label.split()} if label else {})
    return {"from_name": control, "to_name": image, "type": "rectanglelabels", "value": value} | SIZES | more


def task(data, *annotations):
    data = {"image": data} if isinstance(data, str) else data
    return {"data": data, "annotations": [{"result": results} for results in annotations]}


def flat(tasks):
    """A row for each annotation, the newest first, or one for a task that has none."""
    for number, own in enumerate(tasks, 1):
        for order, annotation in reversed(list(enumerate(own["annotations"], 1))):
            row = own["data"] | {
                "id": number,
                "annotation_id": order,
                "annotator": 1,
                "created_at": f"2025-01-0{order}",
            }
            for found in annotation["result"]:
                row.setdefault(found["from_name"], []).append(found["value"] | SIZES)
            yield row
        if not own["annotations"]:
            yield own["data"] | {"id": number, "annotation_id": None, "annotator": None}


def as_json(root, tasks):
    write_json(root / "export.json", tasks)


def as_min(root, tasks):
    write_json(root / "export.json", list(flat(tasks)))


def as_csv(root, tasks, delimiter=",", title="", encoding="utf-8"):
    rows = [{key: json.dumps(v) if isinstance(v, list) else v for key, v in row.items()} for row in flat(tasks)]
    text = io.StringIO()
    writer = csv.DictWriter(text, sorted(set().union(*rows)), quoting=csv.QUOTE_NONNUMERIC, delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    write_text(root / "export.csv", title + text.getvalue(), encoding)


def as_spreadsheet(root, tasks):
    as_csv(root, tasks, ";", "Project 3;;\r\n;;\r\n", "utf-16")


@pytest.fixture(params=[as_json, as_min, as_csv, as_spreadsheet])
def read(request, tmp_path):
    """Gives each image's objects."""

    def read(*tasks):
        for stem in "abc":
            write_image(tmp_path / f"{stem}.jpg")
        request.param(tmp_path, tasks)
        dataset = load(tmp_path)
        dataset.problems.raise_refusals()
        return dict(zip(files(dataset)["train"], objects_by_image(dataset), strict=True))

    return read


def test_a_task_that_nobody_has_opened_is_left_out_and_an_empty_annotation_is_a_negative(read):
    unopened = [task(f"/data/upload/1/{'x' * 60}{number}.jpg") for number in range(1000)]
    found = read(*unopened, task("a.jpg", [result("cat")]), task("b.jpg", []), task("c.jpg"))
    assert found == {"a.jpg": [("cat", BOX)], "b.jpg": []}


def test_of_several_annotators_the_last_with_regions_counts(read):
    assert read(task("a.jpg", [result("first")], [result("last")], [])) == {"a.jpg": [("last", BOX)]}


@pytest.mark.parametrize(
    ("fields", "names", "controls"),
    [
        (("image1", "image2"), ("image1", "image2"), ("label1", "label2")),
        (("image", "image2"), ("img", "img-2"), ("label", "label_2")),
        (("left_url", "urlRight"), ("left_url", "right"), ("boxes_url", "boxes_right")),
    ],
)
def test_each_image_of_a_task_has_its_own_regions(read, fields, names, controls):
    data = dict(zip(fields, ("a.jpg", "b.jpg"), strict=True)) | {"thumbnail": "c.jpg"}
    results = [result(*given) for given in zip(("cat", "dog"), controls, names, strict=True)]
    assert read(task(data, results)) == {"a.jpg": [("cat", BOX)], "b.jpg": [("dog", BOX)]}


@pytest.mark.parametrize("data", [{"before": "x/a.jpg", "after": "y/a.jpg"}, {"image": "a.jpg", "other": "b.jpg"}])
def test_regions_that_could_be_on_either_image_are_refused(read, data):
    with pytest.raises(UserError, match="several images in a task"):
        read(task(data, [result("cat", "boxes", "left"), result("dog", "marks", "right")]))


def test_a_list_of_pages_is_read_from_json_and_refused_from_a_flat_export(read, request):
    pages = task({"pages": ["a.jpg", "b.jpg"]}, [result("cat", image="pdf", item_index=1)])
    if "as_json" in request.node.name:
        assert read(pages) == {"a.jpg": [], "b.jpg": [("cat", BOX)]}
    else:
        with pytest.raises(UserError, match="several images in a task"):
            read(pages)


def test_the_shape_and_the_label_may_be_two_controls_on_any_field(read):
    results = [result("", "bbox", id="r"), result("", id="r", value=LS_BOX | {"labels": ["cat"]})]
    data = {"ocr": "/data/upload/1/0badcafe-a.jpg", "original_name": "a.jpg"}
    assert read(task(data, results)) == {"a.jpg": [("cat", BOX)]}


def test_several_labels_are_one_class_in_any_order(read):
    found = read(task("a.jpg", [result("car parked")]), task("b.jpg", [result("parked car")]))
    assert found == {"a.jpg": [("car parked", BOX)], "b.jpg": [("car parked", BOX)]}


def test_brush_strokes_are_not_left_as_background(read):
    brush = result("", type="brushlabels", value={"format": "rle", "rle": [0, 1], "brushlabels": ["cat"]})
    with pytest.raises(UserError, match="would be learnt as background"):
        read(task("a.jpg", [result("cat")]), task("b.jpg", [brush]), task("c.jpg", [brush]))
