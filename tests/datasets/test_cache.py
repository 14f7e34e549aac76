import io
import os
import re
import time
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from detfit.datasets import sources
from detfit.datasets.formats import coco
from detfit.images.blocks import read_window
from tests.helpers import edit_json, load, truncate, write_coco, write_image

RECORDS = {
    "annotations": [{"segmentation": [[10, 20, 40, 20, 40, 60]]}, {"bbox": [90, 0, 50, 10], "iscrowd": 1}],
    "images": [{}, {}],
    "categories": [{"id": "1", "name": "chat é"}],
}


@pytest.fixture
def parses(tmp_path, monkeypatch):
    """The files that were parsed, with every file large enough to be cached."""
    monkeypatch.setenv("DETFIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sources, "LEAST_BYTES", 0)
    parsed, read = [], coco.read
    monkeypatch.setattr(coco, "read", lambda path, problems: parsed.append(path) or read(path, problems))
    return parsed


@pytest.fixture
def root(tmp_path):
    return write_coco(tmp_path / "data", **RECORDS)


def summary(dataset):
    split = dataset.splits["train"]
    return dataset.fingerprint(), dataset.problems, dataset.category_ids, split.path(1), split.image_id(1)


def test_the_second_opening_parses_nothing_and_gives_the_same(root, parses):
    first, second = load(root), load(root)
    assert len(parses) == 1 and summary(first) == summary(second)
    assert second.problems.counts["clipped_box"] == 1


def test_a_changed_file_folder_or_setting_is_read_again(root, parses):
    load(root)
    edit_json(root / "annotations.json", lambda content: content["annotations"][1].update(image_id=2))
    assert load(root).splits["train"].objects.images.tolist() == [0, 1]
    assert load(root, "data.crowd_as_objects=true").splits["train"].counts()["instances"] == 2
    (root / "images/2.jpg").unlink()
    assert load(root, "data.crowd_as_objects=true").problems.counts["missing_image"] == 1
    assert len(list((root.parent / "cache/indexes").iterdir())) == 1


def test_sizes_that_come_from_the_images_are_not_cached(tmp_path, parses):
    root = write_coco(tmp_path / "data", images=[{"width": None}])
    load(root)
    write_image(root / "images/1.jpg", size=(200, 90))
    assert load(root).splits["train"].size(0) == (90, 200)


def test_a_damaged_or_unwritable_cache_only_costs_time(root, parses, monkeypatch):
    expected = summary(load(root))
    truncate(next((root.parent / "cache/indexes").iterdir()))
    assert summary(load(root)) == expected
    monkeypatch.setenv("DETFIT_CACHE", str(root / "annotations.json"))
    assert summary(load(root)) == expected and len(parses) == 3


def test_a_sector_that_a_power_cut_left_empty_changes_nothing(tmp_path, parses):
    root = write_coco(tmp_path / "data", **RECORDS | {"annotations": RECORDS["annotations"] * 300})
    expected = summary(load(root))
    (index,) = (tmp_path / "cache/indexes").iterdir()
    whole = index.read_bytes()
    in_headers = [found.end() for found in re.finditer(b"'shape': ", whole)]
    for start in [*in_headers, *range(0, len(whole), 4096)]:
        index.write_bytes(whole[:start] + bytes(len(whole[start : start + 512])) + whole[start + 512 :])
        assert summary(load(root)) == expected
    assert len(parses) > len(in_headers) > 0


def replace_in_place(path, content):
    """With the size and the mtime that it had, as `cp -p` or `rsync -t` can leave them."""
    before = path.stat()
    time.sleep(0.02)  # the clock of a file system is coarse
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_tiles_have_the_pixels_of_an_image_that_was_replaced(tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (100, 80), name).save(f"{name}.bmp")

    def colour():
        return read_window(Path("red.bmp"), (80, 100), True, (0, 0, 20, 20), (20, 20)).getpixel((5, 5))

    assert colour() == (255, 0, 0)
    replace_in_place(Path("red.bmp"), Path("blue.bmp").read_bytes())
    assert colour() == (0, 0, 255)


@pytest.mark.parametrize("as_zip", [False, True])
def test_annotations_and_archives_that_were_replaced_are_read_again(root, parses, as_zip):
    def stored(annotations):
        if not as_zip:
            return annotations
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr("annotations.json", annotations)
            for image in root.glob("images/*"):
                archive.write(image, image.name)
        return content.getvalue()

    annotations, path = (
        (root / "annotations.json").read_bytes(),
        Path("set.zip") if as_zip else root / "annotations.json",
    )
    path.write_bytes(stored(annotations))
    assert load(path if as_zip else root).classes == ("chat é",)
    replace_in_place(path, stored(annotations.replace(b"chat", b"loup")))
    assert load(path if as_zip else root).classes == ("loup é",)
