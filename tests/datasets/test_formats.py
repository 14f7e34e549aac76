"""Each format's reader, on one dataset saved in all of them and on what is particular to each."""

import base64
import io
import math
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageFilter

from detfit.errors import UserError
from tests.datasets import exports
from tests.datasets.exports import SCENES, SIZE, WRITERS, export, mask_of, write_json, write_png
from tests.helpers import load, truncate, write_image, write_text

TEXT_FORMATS = [name for name in WRITERS if name != "masks"]
BOX = [10, 20, 30, 40]


def assert_is_the_scene(dataset, split="train", masks=True):
    split = dataset.splits[split]
    assert [split.path(position).stem.lower() for position in range(len(split))] == list(SCENES)
    expected = [(image, *item) for image, items in enumerate(SCENES.values()) for item in items]
    assert split.objects.images.tolist() == [image for image, _, _ in expected]
    assert split.objects.has_mask.tolist() == [masks] * len(expected)
    for row, (_, name, outline) in enumerate(expected):
        assert dataset.classes[split.objects.labels[row]] == name
        np.testing.assert_allclose(split.objects.boxes[row], exports.box(outline))
        found, drawn = mask_of(split, row), exports.pixels(outline)
        assert not masks or (found & drawn).sum() > 0.98 * (found | drawn).sum()


def read(root, *overrides):
    """With one image, a.jpg: the objects as (class, box, mask pixels), and the problems."""
    write_image(root / "a.jpg")
    dataset = load(root, *overrides)
    split = dataset.splits["train"]
    rows = enumerate(zip(split.objects.labels, split.objects.boxes.round(6).tolist(), strict=True))
    return [(dataset.classes[label], box, mask_of(split, row).sum()) for row, (label, box) in rows], dataset.problems


def disc(radius_x, radius_y):
    return pytest.approx(math.pi * radius_x * radius_y, rel=0.02)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_objects(tmp_path, name):
    dataset = load(export(tmp_path, name))
    assert_is_the_scene(dataset, masks=name != "csv")
    assert dataset.problems.counts.keys() <= {"relocated_image", "missing_labels"}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_in_split_folders_and_zipped(tmp_path, name):
    for folder in ("trainingset", "Valid", "testset"):
        export(tmp_path / "set" / folder, name)
    dataset = load(shutil.make_archive("download", "zip", tmp_path, "set"))
    for split, folder in {"train": "trainingset", "val": "Valid", "test": "testset"}.items():
        assert_is_the_scene(dataset, split, masks=name != "csv")
        assert {dataset.splits[split].path(position).parts[-3] for position in range(3)} == {folder}


@pytest.mark.parametrize("name", TEXT_FORMATS)
@pytest.mark.parametrize(
    ("line_end", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\n\n", "utf-16"), ("\n", "cp1252")]
)
def test_line_ends_empty_rows_encodings_and_capital_extensions(tmp_path, name, line_end, encoding):
    files = [file for file in export(tmp_path, name).rglob("*.*") if file.suffix != ".jpg"]
    assert files
    for file in files:
        text = f"\n{file.read_text('utf-8')}\n".replace("\n", line_end)
        write_text(file.rename(file.with_suffix(file.suffix.upper())), text, encoding)
    assert_is_the_scene(load(tmp_path), masks=name != "csv")


@pytest.mark.parametrize(
    ("name", "annotations"),
    [
        ("labelme", "images"),
        ("via_2", "via_export.json"),
        ("cvat_masks", "annotations.xml"),
        ("label_studio_min", "min.json"),
        ("masks", "masks"),
        ("csv", "_annotations.csv"),
    ],
)
def test_named_annotations_need_no_format(tmp_path, name, annotations):
    dataset = load(export(tmp_path, name), f"data.train.annotations={annotations}", "data.train.images=images")
    assert_is_the_scene(dataset, masks=name != "csv")


@pytest.mark.parametrize(("first", "second"), [("coco", "labelme"), ("voc", "masks"), ("labelme", "csv")])
def test_the_richer_format_is_read_and_the_other_is_offered(tmp_path, first, second):
    dataset = load(export(export(tmp_path, first), second))
    assert_is_the_scene(dataset)
    (offer,) = dataset.problems.examples["other_format"]
    assert offer.startswith(f"data.format={second} ") and dataset.problems.counts == {"other_format": 1}
    assert_is_the_scene(load(tmp_path, offer.split()[0]), masks=second != "csv")


def test_labelme_shapes(tmp_path):
    patch = io.BytesIO()
    Image.new("L", (4, 3), 1).save(patch, "PNG")
    mask = {"shape_type": "mask", "points": [[98, 0], [101, 2]], "mask": base64.b64encode(patch.getvalue()).decode()}
    square = [[0, 0], [10, 0], [10, 10], [0, 10]]
    shapes = [
        {"label": "box", "shape_type": "rectangle", "points": [[40, 60], [10, 20]]},
        {"label": "disc", "shape_type": "circle", "points": [[50, 40], [62, 56]]},
        {"label": "parts", "points": square, "group_id": 0},
        {"label": "other", "points": square, "group_id": 0},
        {"label": "parts", "points": np.add(square, 20).tolist(), "group_id": 0},
        {"label": "painted", "group_id": 1} | mask,
        {"label": "painted", "group_id": 1, "points": square},
        {"label": "dot", "shape_type": "point", "points": [[1, 1]]},
        {"label": "path", "shape_type": "linestrip", "points": square},
        {"label": "__ignore__", "points": square},
    ]
    write_json(tmp_path / "a.json", exports.labelme_file(shapes, r"..\old\renamed.jpg"))
    objects, problems = read(tmp_path)
    assert objects == [
        ("box", BOX, 0),
        ("disc", [30, 20, 40, 40], disc(20, 20)),
        ("parts", [0, 0, 30, 30], 200),
        ("other", [0, 0, 10, 10], 100),
        ("painted", [0, 0, 100, 10], 106),
    ]
    assert problems.counts == {"unsupported_shape": 2, "ignored_shape": 1, "box_only": 1}
    assert problems.examples["unsupported_shape"] == ["a.jpg, shape 8 (point)", "a.jpg, shape 9 (linestrip)"]


def test_labelme_with_its_image_inside_and_a_damaged_file(tmp_path):
    write_image(picture := tmp_path / "elsewhere/a.jpg")
    embedded = {"imageData": base64.b64encode(picture.read_bytes()).decode()}
    write_json(tmp_path / "set/a.json", exports.labelme_file([]) | embedded)
    assert load(tmp_path / "set").splits["train"].path(0).read_bytes() == picture.read_bytes()
    truncate(export(tmp_path / "cut", "labelme") / "images/b.json")
    with pytest.raises(UserError, match=r"b\.json is not valid JSON"):
        load(tmp_path / "cut")


def test_labelme_with_a_long_image_before_its_shapes(tmp_path):
    shapes = [{"label": "cat", "shape_type": " Rectangle.", "points": [[10, 20], [40, 60]]}]
    write_json(tmp_path / "a.json", {"imageData": "A" * 2**17, "imagePath": "a.jpg", "shapes": shapes})
    assert read(tmp_path)[0] == [("cat", BOX, 0)]


def write_via(root, *regions):
    regions = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    return write_json(root / "via.json", {"a.jpg9": {"filename": "a.jpg", "regions": regions}}).parent


VIA_BOX = {"name": "rect", "x": 10, "y": 20, "width": 30, "height": 40}


def test_via_shapes(tmp_path):
    shapes = [
        VIA_BOX,
        {"name": "circle", "cx": 50, "cy": 40, "r": 20},
        {"name": "ellipse", "cx": 50, "cy": 40, "rx": 30, "ry": 10, "theta": math.pi / 2},
        {"name": "polyline", "all_points_x": [1, 9, 5], "all_points_y": [1, 1, 9]},
    ]
    objects, problems = read(write_via(tmp_path, *((shape, {"name": "cat"}) for shape in shapes), (VIA_BOX, {})))
    assert objects == [
        ("cat", BOX, 0),
        ("cat", [30, 20, 40, 40], disc(20, 20)),
        ("cat", [40, 10, 20, 60], disc(30, 10)),
    ]
    assert problems.counts == {"unsupported_shape": 1, "unlabelled_shape": 1, "lost_objects": 2, "box_only": 1}


@pytest.mark.parametrize(
    ("attributes", "name", "problems"),
    [
        ({}, "object", {"unnamed_class": 1}),
        ({"animal": {"cat": True, "dog": False}, "note": ""}, "cat", {}),
        ({"quality": "good", "Object Class": "cat"}, "cat", {}),
    ],
)
def test_via_takes_the_class_from_an_attribute(tmp_path, attributes, name, problems):
    objects, found = read(write_via(tmp_path, (VIA_BOX, attributes)))
    assert (objects, found.counts) == ([(name, BOX, 0)], problems)


def test_cvat_shapes(tmp_path):
    shapes = """
        <box label="turned" xtl="20" ytl="30" xbr="80" ybr="40" rotation="90.00"/>
        <ellipse label="oval" cx="50" cy="40" rx="30" ry="10"/>
        <polygon label="parts" points="0,0;10,0;10,10;0,10" group_id="1"/>
        <mask label="parts" rle="1, 3" left="20" top="20" width="2" height="2" group_id="1"/>
        <points label="dot" points="1,1"/><polyline label="path" points="1,1;2,2;5,1"/><tag label="indoors"/>"""
    write_text(tmp_path / "annotations.xml", exports.cvat_file({"a.jpg": shapes}))
    objects, problems = read(tmp_path)
    oval = ("oval", [20, 30, 60, 20], disc(30, 10))
    assert objects == [("turned", [45, 5, 10, 60], 0), oval, ("parts", [0, 0, 22, 22], 103)]
    assert problems.counts == {"rotated_box": 1, "unsupported_shape": 3, "box_only": 1}


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        ('<box label="a" xtl="1" ytl="1" xbr="5"/>', "it has no 'ybr'"),
        ('<mask label="a" rle="1, 9" left="0" top="0" width="2" height="2"/>', "its rle does not cover 2x2"),
    ],
)
def test_a_damaged_cvat_shape_is_named(tmp_path, shape, complaint):
    write_text(tmp_path / "annotations.xml", exports.cvat_file({"a.jpg": shape}))
    with pytest.raises(UserError, match=f"a.jpg, shape 1: {complaint}"):
        read(tmp_path)


def test_one_cvat_or_csv_file_with_subsets(tmp_path):
    subsets = {"a.jpg": "Train", "b.jpg": "Validation", "c.jpg": "Test"}
    write_text(
        tmp_path / "annotations.xml", exports.cvat_file(dict.fromkeys(subsets, '<tag label="seen"/>'), subsets.get)
    )
    write_text(tmp_path / "a.csv", "set,image,x,y,w,h\n" + "".join(f"{s},{n},1,1,5,5\n" for n, s in subsets.items()))
    for name, subset in subsets.items():
        write_image(tmp_path / "images" / subset / name)
    for chosen in ("cvat", "csv"):
        splits = load(tmp_path, f"data.format={chosen}").splits
        found = {name: [split.path(row).name for row in range(len(split))] for name, split in splits.items()}
        assert found == {"train": ["a.jpg"], "val": ["b.jpg"], "test": ["c.jpg"]}


LS_BOX = {"x": 10, "y": 25, "width": 30, "height": 50, "rotation": 0}


def test_label_studio_shapes(tmp_path):
    values = [
        LS_BOX | {"rectanglelabels": ["box"]},
        {"x": 50, "y": 25, "width": 30, "height": 50, "rotation": 90, "rectanglelabels": ["turned"]},
        {"x": 50, "y": 50, "radiusX": 30, "radiusY": 12.5, "ellipselabels": ["oval"]},
        {"x": 5, "y": 5, "width": 0.3, "keypointlabels": ["dot"]},
        {"format": "rle", "rle": [0, 1], "brushlabels": ["paint"]},
        LS_BOX,
        LS_BOX | {"labels": ["apart"]},
    ]
    task = exports.label_studio_task(values, "/data/local-files/?d=my%20set/a.jpg")
    task["annotations"][0]["result"][-1]["id"] = "r5"
    write_json(tmp_path / "export.json", [task])
    objects, problems = read(tmp_path)
    oval = ("oval", [20, 30, 60, 20], disc(30, 10))
    assert objects == [("box", BOX, 0), ("turned", [10, 20, 40, 30], 0), oval, ("apart", BOX, 0)]
    assert [example.split()[-1] for example in problems.examples["unsupported_shape"]] == [
        "(keypointlabels)",
        "(brushlabels)",
    ]


def test_label_studio_reads_one_annotation_of_each_finished_task(tmp_path):
    tasks = [
        exports.label_studio_task([LS_BOX | {"rectanglelabels": [name]}], ground_truth=name == "truth")
        for name in ("first", "truth", "last")
    ]
    tasks[0]["annotations"] += tasks[1]["annotations"] + tasks[2]["annotations"]
    write_json(tmp_path / "export.json", [tasks[0], exports.label_studio_task([], "b.jpg", was_cancelled=True)])
    objects, problems = read(tmp_path)
    assert (objects, problems.counts) == ([("truth", BOX, 0)], {"unfinished_task": 1})


def two_objects(background, first, second, dtype=np.uint8):
    values = np.full((*SIZE, *np.shape(background)), background, dtype)
    values[20:60, 10:40], values[70:, 90:] = first, second
    return values


TWO_OBJECTS = [("object", BOX, 1200), ("object", [90, 70, 10, 10], 100)]


@pytest.mark.parametrize(
    "values",
    [
        two_objects(0, 1, 255),
        two_objects(0, 256, 60000, np.uint16),
        two_objects((0, 0, 0), (0, 0, 9), (9, 0, 0)),
        two_objects((255, 255, 255), (0, 0, 9), (9, 0, 0)),
        two_objects((7, 7, 7, 0), (0, 0, 0, 255), (9, 0, 0, 255)),
    ],
    ids=["grey", "16 bits", "colours", "on white", "transparent"],
)
def test_a_mask_has_a_value_or_a_colour_for_each_object(tmp_path, values):
    write_png(tmp_path / "masks/a.png", values)
    objects, problems = read(tmp_path)
    assert (objects, problems.counts) == (TWO_OBJECTS, {"unnamed_class": 1})


@pytest.mark.parametrize("file", ["PedMasks/a_mask.png", "labels/A.PNG", "gt/a.png.png", "SegmentationObject/a.png"])
def test_a_mask_is_found_by_its_images_name_and_never_taken_for_it(tmp_path, file):
    write_image(tmp_path / "PNGImages/a.png")
    mask = Image.fromarray(two_objects(0, 1, 2)).convert("P")
    mask.paste(255, (0, 0, 5, 5))  # Pascal VOC's void
    (tmp_path / file).parent.mkdir()
    mask.save(tmp_path / file)
    dataset = load(tmp_path)
    assert (dataset.splits["train"].name(0), dataset.problems.counts) == ("PNGImages/a.png", {"unnamed_class": 1})
    assert dataset.splits["train"].objects.areas.tolist() == [1200, 100]


def test_a_mask_file_for_each_object(tmp_path):
    for stem in "ab":
        write_image(tmp_path / f"{stem}/images/{stem}.png")
        write_png(tmp_path / f"{stem}/masks/1.png", two_objects(0, 255, 0))
        write_png(tmp_path / f"{stem}/masks/2.png", two_objects(0, 0, 255))
    split = load(tmp_path).splits["train"]
    assert (split.objects.images.tolist(), split.objects.areas.tolist()) == ([0, 0, 1, 1], [1200, 100] * 2)
    assert split.name(1) == "b/images/b.png"


def test_a_smoothed_mask_is_refused(tmp_path):
    smoothed = Image.fromarray(two_objects(0, 255, 0)).filter(ImageFilter.GaussianBlur(1))
    write_png(tmp_path / "masks/a.png", np.asarray(smoothed))
    assert read(tmp_path)[1].examples["smoothed_mask"] == ["masks/a.png"]


def test_binary_masks_with_several_regions_are_refused(tmp_path):
    for stem in "ab":
        write_image(tmp_path / f"images/{stem}.jpg")
        write_png(tmp_path / f"masks/{stem}.png", two_objects(0, 255, 255))
    assert load(tmp_path).problems.counts == {"unnamed_class": 1, "separate_regions": 2}


@pytest.mark.parametrize(
    "text",
    [
        "Boxes of May\n\nFileName;Class;XMin;YMin;XMax;YMax\n;;;;;\na.jpg;big cat;10,0;20;40;60,00\n",
        'sep=,\n"image path", "label", "x1", "y1", "x2", "y2"\n"a.jpg", "big cat", 10, 20, 40, 60',
        "label_name\tbbox_x\tbbox_y\tbbox_width\tbbox_height\timage_name\timage_width\n"
        "big cat\t10\t20\t30\t40\ta.jpg\t100",
        ",image,class,x_center,y_center,width,height\n0,a.jpg,big cat,25,40,30,40",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,big cat,0.1,0.4,0.25,0.75",
        'image_id,width,height,bbox,label\na,100,80,"[10.0, 20.0, 30.0, 40.0]",big cat',
        "a.jpg,10,20,40,60,big cat",
        "a.jpg,,,,,\na.jpg,10,20,40,60,big cat",
        "a.jpg;10;20;40;60;big cat",
        "name,label,x0,y0,x1,y1\na.jpg,big cat,10,20,40,60\nname,label,x0,y0,x1,y1",
        "file,class,xmin,ymin,xmax,ymax,width,height\na.jpg,big cat,10,20,40,60,30,40",
        "file,x1,y1,x2,y2,x3,y3,x4,y4,class\na.jpg,10,25,35,20,40,55,15,60,big cat",
        "file;label;x_0;x_1;x_2;x_3;y_0;y_1;y_2;y_3\na.jpg;big cat;10;35;40;15;25;20;55;60",
        "file,label,xtl,ytl,xtr,ytr,xbr,ybr,xbl,ybl\na.jpg,big cat,15,20,40,25,35,60,10,55",
        "file,label,P1 X,P1 Y,P2 X,P2 Y,P3 X,P3 Y,P4 X,P4 Y,P5 X,P5 Y\na.jpg,big cat,10,25,35,20,40,55,15,60,,",
        "a.jpg,10,25,35,20,40,55,15,60,big cat",
        "file,label,x,y,w,h\n-,-,px,px,px,px\na.jpg,big cat,10,20,30,40",
        "file,label,x,y,w,h\na.jpg,big\N{NO-BREAK SPACE}cat,40,60,-30,-40",
    ],
    ids=[
        "spreadsheet",
        "quoted",
        "sides",
        "centres",
        "fractions",
        "one column",
        "no header",
        "negative first",
        "semicolons",
        "joined",
        "box sides",
        "four corners",
        "corners from 0",
        "named corners",
        "up to five corners",
        "corners without a header",
        "units",
        "drawn backwards",
    ],
)
def test_csv_forms(tmp_path, text):
    write_text(tmp_path / "boxes.csv", text)
    assert read(tmp_path)[0] == [("big cat", BOX, 0)]


def test_csv_boxes_follow_an_image_that_was_resized(tmp_path):
    write_text(tmp_path / "a.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,160,cat,20,40,80,120")
    write_image(tmp_path / "a.jpg")
    split = load(tmp_path).splits["train"]
    assert (split.size(0), split.objects.boxes.tolist()) == ((160, 200), [[20, 40, 60, 80]])


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("a.jpg;cat;1;2;3;", "line 3: it needs a file name and four"),
        ("a.jpg;cat;1;2;1,234;4", "line 3: xmax is '1,234'"),
    ],
)
def test_a_bad_csv_row_is_refused_by_line(tmp_path, row, complaint):
    write_text(tmp_path / "boxes.csv", f"filename;class;xmin;ymin;xmax;ymax\n\n{row}")
    with pytest.raises(UserError, match=complaint):
        read(tmp_path)


def test_a_zip_is_unpacked_once_and_only_into_the_cache(tmp_path, monkeypatch, messages):
    monkeypatch.setenv("DETFIT_CACHE", str(tmp_path / "cache"))
    root = export(tmp_path / "set", "coco")
    with zipfile.ZipFile("set.ZIP", "w") as archive:
        for file in root.rglob("*.*"):
            archive.writestr(str(file.relative_to(root)).replace("/", "\\"), file.read_bytes())
        archive.writestr("../../../outside.txt", "")
        archive.writestr("__MACOSX/._a.json", "")
    for _ in range(2):
        assert load("set.ZIP").fingerprint() == load(root).fingerprint()
    assert sum("Unpacking" in line for line in messages) == 1
    (outside,) = tmp_path.rglob("outside.txt")
    assert outside.parent.parent == tmp_path / "cache/archives"


def test_a_zip_that_is_cut_short_or_too_large_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("DETFIT_CACHE", str(tmp_path / "cache"))
    shutil.make_archive("set", "zip", export(tmp_path / "set", "coco"))
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with pytest.raises(UserError, match="Set DETFIT_CACHE to a folder on a larger disk"):
        load("set.zip")
    truncate(tmp_path / "set.zip")
    with pytest.raises(UserError, match=r"set\.zip is damaged"):
        load("set.zip")
