"""PNG masks in the colours that tools give them, and holes in the formats that have only outlines."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from detfit.datasets.formats import mask_files
from detfit.datasets.formats.mask_files import Mask, regions
from detfit.errors import UserError
from detfit.structures.run_lengths import edges_of
from tests.datasets import exports
from tests.datasets.exports import SIZE, objects_by_image, write_json, write_png
from tests.datasets.test_formats import BOX, TWO_OBJECTS, read, two_objects
from tests.helpers import coco, load, write_image, write_text

ONE_OBJECT = TWO_OBJECTS[:1]


def paletted(values, colours, **options):
    image = Image.fromarray(values).convert("P")
    image.putpalette([channel for index in range(256) for channel in colours.get(index, (0, 0, 0))])
    image.info.update(options)
    return image


WHITE, RED, BLUE = (255, 255, 255), (200, 0, 0), (0, 0, 200)


@pytest.mark.parametrize(
    ("image", "objects"),
    [
        (Image.fromarray(two_objects(255, 0, 255)), ONE_OBJECT),
        (Image.fromarray(two_objects(True, False, True, bool)), ONE_OBJECT),
        (Image.fromarray(two_objects(1, 0, 1, np.uint16)), ONE_OBJECT),
        (Image.fromarray(two_objects(WHITE, (0, 0, 0), RED)), TWO_OBJECTS),
        (Image.fromarray(two_objects((68, 1, 84), RED, (253, 231, 36))), TWO_OBJECTS),
        (paletted(two_objects(0, 255, 0), {255: WHITE}), ONE_OBJECT),
        (paletted(two_objects(0, 128, 255), {128: RED, 255: WHITE}), TWO_OBJECTS),
        (paletted(two_objects(1, 0, 1), {0: WHITE}), ONE_OBJECT),
        (paletted(two_objects(255, 0, 255), {255: WHITE}), ONE_OBJECT),
        (paletted(two_objects(2, 0, 1), {0: RED, 1: BLUE}, transparency=2), TWO_OBJECTS),
        (paletted(two_objects(0, 1, 2), {}), TWO_OBJECTS),
        (paletted(two_objects(0, 7, 255), {7: RED, 255: (224, 224, 192)}), ONE_OBJECT),
    ],
    ids=[
        *("black on white", "one bit", "0 on 1", "black among colours", "colour map"),
        *("255", "255 and another", "0 is white", "on 255", "transparent index", "no colours", "void"),
    ],
)
def test_the_background_and_the_objects_in_any_colours(tmp_path, image, objects):
    (tmp_path / "masks").mkdir()
    image.save(tmp_path / "masks/a.png")
    assert read(tmp_path)[0] == objects


def test_the_masks_of_a_dataset_share_their_background(tmp_path):
    filling = 255 - two_objects(0, 255, 0)
    for folder, masks in {
        "plain": [two_objects(0, 255, 0)] * 2 + [filling],
        "inverted": [filling, filling | 255],
    }.items():
        for number, values in enumerate(masks):
            write_image(tmp_path / folder / f"images/{number}.jpg")
            write_png(tmp_path / folder / f"masks/{number}.png", values)
    assert load(tmp_path / "plain").splits["train"].objects.areas.tolist() == [1200, 1200, 6800]
    assert objects_by_image(load(tmp_path / "inverted")) == [[("object", BOX)], []]


@pytest.mark.parametrize("has_object_masks", [True, False])
@pytest.mark.parametrize("tool", ["cvat", "labelme"])
def test_class_masks_and_their_list_give_the_classes(tmp_path, tool, has_object_masks):
    write_image(tmp_path / "JPEGImages/a.jpg")
    if has_object_masks:
        write_png(tmp_path / "SegmentationObject/a.png", two_objects(0, 1, 2))
    classes = paletted(two_objects(0, 2, 1), {1: RED, 2: BLUE})
    (tmp_path / "SegmentationClass").mkdir()
    (classes.convert("RGB") if tool == "cvat" else classes).save(tmp_path / "SegmentationClass/a.png")
    if tool == "cvat":
        rows = "# label:color_rgb:parts:actions\r\nbackground:0,0,0::\r\ndog:200,0,0::\r\nbig cat:0; 0; 200.0::\r\n"
        write_text(tmp_path / "labelmap.txt", rows, "utf-16")
    else:
        write_text(tmp_path / "class_names.txt", "_background_\ndog\nbig cat")
    dataset = load(tmp_path)
    assert sorted(*objects_by_image(dataset)) == [("big cat", BOX), ("dog", [90, 70, 10, 10])]
    assert dataset.splits["train"].name(0) == "JPEGImages/a.jpg"


@pytest.mark.parametrize("seed", range(5))
def test_runs_and_regions_are_those_of_the_pixels(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(mask_files, "_STRIP_PIXELS", 20)
    pixels = np.random.default_rng(seed).random((7, 30)) < 0.35
    write_png(tmp_path / "a.png", pixels)
    (edges,) = Mask.read(tmp_path / "a.png").objects()
    assert edges.tolist() == edges_of(pixels).tolist()
    numbers, count = ndimage.label(pixels, np.ones((3, 3)))
    found = [[p for start, end in part.reshape(-1, 2) for p in range(start, end)] for part in regions(edges, 7)]
    assert found == [np.flatnonzero(numbers.ravel("F") == number).tolist() for number in range(1, count + 1)]


@pytest.mark.parametrize("mode", ["L", "P", "RGB"])
def test_a_large_mask_takes_under_a_byte_a_pixel_beside_its_decoded_file(tmp_path, mode):
    mask = Image.new("L", (3000, 3000))
    mask.paste(1, (10, 20, 40, 60))
    (tmp_path / "masks").mkdir()
    mask.convert(mode).save(tmp_path / "masks/a.png")
    write_image(tmp_path / "a.jpg")
    load(tmp_path)  # for the imports
    tracemalloc.start()
    dataset = load(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert objects_by_image(dataset) == [[("object", BOX)]] and peak < 3000**2


def test_a_photograph_among_the_masks_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(mask_files, "MOST_RUNS", 1000)
    write_image(tmp_path / "masks/a.png")
    with pytest.raises(UserError, match="as a photograph's does"):
        read(tmp_path)


OUTER, INNER, APART = [10, 20, 40, 20, 40, 60, 10, 60], [20, 30, 30, 30, 30, 40, 20, 40], [60, 5, 70, 5, 70, 15, 60, 15]


def as_cvat(root, shapes):
    written = (";".join(f"{x},{y}" for x, y in exports.points(outline)) for _, outline in shapes)
    elements = (f'<polygon label="{label}" points="{own}"/>' for (label, _), own in zip(shapes, written, strict=True))
    write_text(root / "annotations.xml", exports.cvat_file({"a.jpg": "".join(elements)}))


def as_labelme(root, shapes):
    write_json(root / "a.json", exports.labelme_file([{"label": n, "points": exports.points(o)} for n, o in shapes]))


def as_coco(root, shapes):
    categories = [{"id": name, "name": name} for name in dict(shapes)]
    records = [{"category_id": n, "segmentation": [o], "bbox": exports.box(o)} for n, o in shapes]
    write_json(root / "a.json", coco(records, [{"file_name": "a.jpg"}], categories))


def as_yolo(root, shapes):
    names = list(dict(shapes))
    write_text(root / "classes.txt", "\n".join(names))
    rows = ([names.index(n), *np.ravel(exports.points(o, (1 / SIZE[1], 1 / SIZE[0])))] for n, o in shapes)
    write_text(root / "a.txt", "\n".join(" ".join(map(str, row)) for row in rows))


@pytest.mark.parametrize("write", [as_cvat, as_labelme, as_coco, as_yolo])
@pytest.mark.parametrize("name", ["background", "_background_", "Background"])
def test_a_background_shape_on_an_object_is_a_hole(tmp_path, write, name):
    write(tmp_path, [("cat", OUTER), (name, INNER), ("cat", APART)])
    assert read(tmp_path)[0] == [("cat", BOX, 1100), ("cat", [60, 5, 10, 10], 100)]
    assert load(tmp_path).classes == ("cat",)


def test_a_background_that_lies_beside_or_around_the_objects_is_a_class(tmp_path):
    as_labelme(tmp_path, [("cat", INNER), ("background", OUTER), ("background", APART)])
    assert [(name, pixels) for name, _, pixels in read(tmp_path)[0]] == [
        ("cat", 100),
        ("background", 1200),
        ("background", 100),
    ]


@pytest.mark.parametrize(("layer", "expected"), [(1, ("cat", [10, 20, 20, 40], 800)), (-1, ("cat", BOX, 1200))])
def test_cvats_layers_say_whether_a_background_cuts_an_edge(tmp_path, layer, expected):
    shapes = f"""<polygon label="cat" points="10,20;40,20;40,60;10,60" z_order="0"/>
        <box label="background" xtl="30" ytl="0" xbr="100" ybr="80" z_order="{layer}"/>"""
    write_text(tmp_path / "annotations.xml", exports.cvat_file({"a.jpg": shapes}))
    assert read(tmp_path)[0][0] == expected


def test_a_part_inside_another_is_a_hole_where_no_area_says_otherwise(tmp_path):
    shapes = [{"label": "cat", "points": exports.points(outline), "group_id": 1} for outline in (OUTER, INNER)]
    write_json(tmp_path / "a.json", exports.labelme_file(shapes))
    assert read(tmp_path)[0] == [("cat", BOX, 1100)]
