"""Class masks: how their values are stored, which are ignored, and what is mended or refused."""

import io
import tracemalloc

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

from detfit.datasets.problem_kinds import CLASS_MASKS, Severity
from detfit.errors import UserError
from detfit.images.decoding import decode
from tests.datasets.class_mask_sets import (
    BLACK,
    GREEN,
    RED,
    WHITE,
    classes,
    labels,
    load,
    paletted,
    scene,
    write,
    write_plain,
)
from tests.helpers import write_image, write_text

THREE, BINARY, VOID = scene(), scene(0, 1, 1), scene(0, 1, -1, int)


@pytest.mark.parametrize(
    ("masks", "ids", "expected"),
    [
        ([scene(0, 255, 255)], [0, 255], BINARY),
        ([scene(False, True, True, bool)], [0, 255], BINARY),
        ([scene(0, 1, 1)], [0, 1], BINARY),
        ([scene(0, 128, 255)], [0, 128, 255], THREE),
        ([scene(0, 1, 255)], [0, 1], VOID),
        ([scene(10, 20, 255)], [10, 20], VOID),
        ([scene(0, 300, 1000, np.uint16)], [0, 300, 1000], THREE),
        ([scene(0, 1, 65535, np.uint16)], [0, 1], VOID),
        ([scene(0, 65535, 65535, np.uint16)], [0, 65535], BINARY),
        ([scene(BLACK, (1, 1, 1), (2, 2, 2))], [0, 1, 2], THREE),
        ([scene(BLACK, (1, 0, 0), (2, 0, 0))], ["#000000", "#010000", "#020000"], THREE),
        ([scene(BLACK, GREEN, WHITE)], ["#000000", "#008000", "#ffffff"], THREE),
        ([scene((9, 9, 9, 0), (*GREEN, 255), (*RED, 255))], ["#000000", "#008000", "#ff0000"], THREE),
        ([scene((*BLACK, 255), (0, 0, 0, 0), (0, 0, 0, 0))], [0, 255], BINARY),
        ([paletted(scene(), {1: RED, 2: GREEN}), scene()], [0, 1, 2], THREE),
        ([paletted(scene(0, 1, 1), {1: WHITE}), scene(0, 255, 0)], [0, 255], BINARY),
        (
            [paletted(scene(), {1: GREEN, 2: RED}), paletted(scene(0, 1, 1), {1: RED})],
            ["#000000", "#008000", "#ff0000"],
            THREE,
        ),
    ],
)
def test_any_way_to_store_the_values(tmp_path, masks, ids, expected):
    dataset = load(write_plain(tmp_path, *masks))
    assert dataset.category_ids == ids and (labels(dataset) == expected).all()
    assert set(dataset.problems.counts) <= {"ignored_value"}


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_tiff_has_negative_numbers_for_void(tmp_path, dtype):
    assert (labels(load(write_plain(tmp_path, scene(0, 1, -1, dtype), suffix="tif"))) == VOID).all()


@pytest.mark.parametrize("count", [2, 21])
def test_pixels_are_kept_however_they_are_scattered(tmp_path, count):
    pixels = np.random.default_rng(0).integers(count, size=(80, 100), dtype=np.uint8)
    pixels[0] = 255
    assert (labels(load(write_plain(tmp_path, pixels))) == np.where(pixels == 255, -1, pixels.astype(int))).all()


def test_a_class_of_one_pixel_or_a_thin_line_is_a_class(tmp_path):
    dot, line, lone = scene(), scene(0, 255, 255), scene(0, 0, 0)
    dot[3, 5], line[5, 10:60], lone[7, 7] = 3, 128, 255
    for number, (pixels, ids) in enumerate([(dot, [0, 1, 2, 3]), (line, [0, 128, 255]), (lone, [0, 255])]):
        dataset = load(write_plain(tmp_path / str(number), pixels))
        assert (np.array(ids)[labels(dataset)] == pixels).all() and not dataset.problems.counts
    assert load(tmp_path / "0").splits["train"].objects.boxes[-1].tolist() == [5, 3, 1, 1]


def test_an_image_that_is_all_ignored_stays(tmp_path):
    split = load(write_plain(tmp_path, scene(), scene(255, 255, 255))).splits["train"]
    assert split.objects_per_image().tolist() == [3, 0]


@pytest.mark.parametrize(
    ("pixels", "setting", "names"),
    [
        (scene(0, 1, 255), "null", ("sea", "land", "void", "255")),
        (scene(0, 1, 255), "auto", ("sea", "land")),
        (scene(), "0", ("land", "void")),
        (scene(0, 1, 255), "[2,255]", ("sea", "land")),
        (scene(), "Land", ("sea", "void")),
        (scene(BLACK, GREEN, RED), "auto", ("sea", "land")),
        (scene(BLACK, GREEN, RED), "'#008000'", ("sea", "void")),
        (scene(BLACK, GREEN, RED), "[0,128,0]", ("sea", "void")),
        (scene(BLACK, GREEN, RED), "0", ("land", "void")),
    ],
)
def test_ignore_index(tmp_path, pixels, setting, names):
    write_text(write_plain(tmp_path, pixels) / "classes.txt", "sea 0 0 0\nland 0 128 0\nvoid 255 0 0")
    dataset = load(tmp_path, f"data.ignore_index={setting}")
    dataset.problems.raise_refusals()
    assert dataset.classes == names


def test_an_ignore_index_that_means_nothing_is_refused(tmp_path):
    with pytest.raises(UserError, match="'facade', which is no value"):
        load(write_plain(tmp_path, scene()), "data.ignore_index=facade")


@pytest.mark.parametrize("strays", [[127, 254, 1], range(3, 250, 9)])
def test_stray_values_take_a_class(tmp_path, strays):
    pixels = scene(0, 128, 255)
    pixels[70, 2 : 2 + 3 * len(strays) : 3] = strays
    pixels[30:36, 20:26] = 129
    dataset = load(write_plain(tmp_path, pixels, scene(0, 128, 255)))
    assert dataset.category_ids == [0, 128, 255] and dataset.problems.counts == {"stray_value": 1}
    assert (np.delete(labels(dataset), 70, 0) == np.delete(THREE, 70, 0)).all() and labels(dataset).min() == 0
    assert 129 in load(tmp_path, "data.ignore_problems=[stray_value]").category_ids


def test_a_stray_value_among_indices_is_ignored(tmp_path):
    pixels = scene()
    pixels[0, 0] = 77
    assert (labels(load(write_plain(tmp_path, pixels))) == np.where(pixels == 77, -1, THREE.astype(int))).all()


def as_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


DAMAGE = {
    "jpeg": lambda image: (image, {"suffix": "jpg"}),
    "poor jpeg": lambda image: (image, {"suffix": "jpg", "quality": 40}),
    "jpeg as png": lambda image: (as_jpeg(image, 90), {}),
    "blur": lambda image: (image.filter(ImageFilter.GaussianBlur(1)), {}),
    "resized": lambda image: (image.resize((50, 40), Image.Resampling.BOX).resize((100, 80)), {}),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("values", "ids", "expected"),
    [
        ((0, 255, 255), [0, 255], BINARY),
        ((0, 128, 255), [0, 128, 255], THREE),
        ((BLACK, GREEN, RED), ["#000000", "#008000", "#ff0000"], THREE),
    ],
)
def test_noise_is_mended(tmp_path, damage, values, ids, expected):
    image, options = DAMAGE[damage](Image.fromarray(scene(*values)))
    dataset = load(write_plain(tmp_path, image, **options))
    assert dataset.category_ids == ids and dataset.problems.counts == {"stray_value": 1}
    assert (labels(dataset) != expected).mean() < 0.01


def test_thin_lines_survive_jpeg_and_a_list_names_them(tmp_path):
    pixels = scene(0, 0, 0)
    pixels[np.arange(70), np.arange(70) // 2] = 255
    write_text(write_plain(tmp_path, pixels, suffix="jpg") / "classes.txt", "background\ncrack")
    dataset = load(tmp_path)
    assert classes(dataset) == {0: "background", 255: "crack"} and (labels(dataset) * 255 == pixels).all()


def test_a_narrow_class_survives_jpeg(tmp_path):
    pixels = scene(0, 0, 255)
    for column in range(5, 45, 8):
        pixels[10:70, column : column + 3] = 128
    dataset = load(write_plain(tmp_path, pixels, suffix="jpg"))
    assert (np.array(dataset.category_ids)[labels(dataset)] == pixels).all()


@pytest.mark.parametrize("values", [(0, 1, 1), (0, 1, 2), (0, 1, 255), (0, 10, 20)])
def test_indices_do_not_survive_jpeg(tmp_path, values):
    with pytest.raises(UserError, match="mixed up the classes"):
        load(write_plain(tmp_path, scene(*values), suffix="jpg"))


def test_photographs_are_no_masks(tmp_path):
    for folder in ("images", "masks"):
        write_image(tmp_path / folder / "a.jpg")
    with pytest.raises(UserError, match="photographs"):
        load(tmp_path).problems.raise_refusals()


def test_a_mask_at_another_scale_gives_the_size(tmp_path):
    dataset = load(write_plain(tmp_path, scene()[::2, ::2]))
    assert (labels(dataset) == THREE[::2, ::2]).all() and dataset.problems.counts == {"rescaled_mask": 1}


@pytest.mark.parametrize("mask", ["as stored", "as viewed", "with the same tag"])
def test_an_image_is_turned_as_its_mask_is(tmp_path, mask):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {"exif": exif} if mask == "with the same tag" else {}
    write(tmp_path, None, "masks/a.png", np.rot90(scene(), -1) if mask == "as viewed" else scene(), **options)
    write(tmp_path, None, "images/a.jpg", scene(0, 100, 200), exif=exif, quality=100)
    dataset = load(tmp_path)
    split = dataset.splits["train"]
    seen = np.asarray(decode(split.path(0), split.size(0)))[..., 0]
    assert (np.rint(seen / 100) == labels(dataset)).all() and not dataset.problems.counts


def two_sets(root):
    write(write_plain(root, scene()), None, "seg/0.png", scene(0, 1, 1))


def unnamed(root):
    write_text(write_plain(root, scene(0, 1, 5)) / "classes.txt", "background\na\nb")


def numbered(root):
    stripes = [(np.arange(100) * (objects + 1) // 100).astype(np.uint8) for objects in (2, 3, 4)]
    write_plain(root, *(np.tile(row, (80, 1)) for row in stripes))


def foggy(root):
    ramp = np.tile(np.interp(np.arange(100), (25, 75), (0, 255)).astype(np.uint8), (80, 1))
    write_plain(root, ramp, *[scene(0, 255, 255)] * 3)


REFUSALS = {
    "several_masks": (two_sets, None, 3),
    "unnamed_value": (unnamed, 3, 4),
    "numbered_objects": (numbered, 2, 5),
    "unclear_255": (lambda root: write_plain(root, scene(0, 1, 1), *[scene(0, 255, 255)] * 2), 2, 2),
    "unclear_mask": (foggy, None, 2),
    "misshapen_mask": (lambda root: write_plain(root, scene()[:, ::2], scene(0, 1, 1)), 3, 2),
}


@pytest.mark.parametrize("kind", [name for name, kind in CLASS_MASKS.items() if kind.severity is Severity.REFUSED])
def test_what_is_ambiguous_is_refused_until_the_user_decides(tmp_path, kind):
    make, *class_counts = REFUSALS[kind]
    make(tmp_path)
    with pytest.raises(UserError, match=f"ignore_problems=.{kind}"):
        load(tmp_path).problems.raise_refusals()
    for key, count in zip(("repair", "ignore_problems"), class_counts, strict=True):
        if count:
            dataset = load(tmp_path, f"data.{key}=[{kind}]")
            dataset.problems.raise_refusals()
            assert len(dataset.classes) == count and labels(dataset).shape == (80, 100)


def test_memory_does_not_grow_with_the_masks_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr("detfit.datasets.threads._MOST_THREADS", 1)
    large = Image.fromarray(scene()).resize((2000, 1600), Image.Resampling.NEAREST)
    load(write_plain(tmp_path / "first", scene()))  # for the imports
    write_plain(tmp_path / "large", *[large] * 6)
    tracemalloc.start()
    load(tmp_path / "large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 1600
