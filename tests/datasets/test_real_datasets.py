"""Public datasets as their authors exported them. They are not shipped: DETFIT_TEST_DATA names their folder."""

import json

import numpy as np
import pytest

from detfit.datasets.scaling_choice import settle_scaling
from detfit.datasets.splits.groups import source_image
from detfit.errors import UserError
from detfit.loading.samples import SampleReader
from harness import TINY, checkpoint, run
from tests.datasets.exports import mask_of
from tests.helpers import load

# Images and instances of each split, less crowd regions and boxes without area.
COUNTS = {
    "balloon": {"train": (61, 255), "val": (13, 50)},
    "coco_tiny": {"train": (50, 465), "val": (50, 377)},
    "bccd_voc": {"train": (205, 2804), "val": (87, 1137), "test": (72, 945)},
    "nanoparticles_roboflow": {"train": (93, 9769), "test": (4, 230)},
    "fruits_labelme2coco": {"train": (18, 165)},
    "road_signs_yolo": {"train": (22, 31), "val": (22, 27)},
    "bad_boxes_cvat": {"train": (6, 29)},
    "car_damage_via": {"train": (62, 152), "val": (8, 12)},
    "street_cvat_xml": {"train": (12, 125)},
    "voc_labelme": {"train": (3, 12)},
}


WITHOUT_MASKS = ("bccd_voc", "road_signs_yolo", "street_cvat_xml")
LONG = ("balloon", "bccd_voc", "nanoparticles_roboflow", "car_damage_via", "street_cvat_xml", "voc_labelme")
# The reported faults that are refused, with any settings that then give the reading.
REFUSED = {"coco_two_files_one_split": (), "labelme_numbered_instances": ("data.repair=[numbered_classes]",)}
LEFT_OUT = ("voc_images_without_xml",)


@pytest.mark.parametrize("name", COUNTS)
def test_passes_check_from_its_root_alone(real_data, tmp_path, name):
    run("check", f"data.root={real_data / name}", "output=check.json")
    report = json.loads((tmp_path / "check.json").read_text())
    assert {split: (c["images"], c["instances"]) for split, c in report["splits"].items()} == COUNTS[name]
    assert report["has_masks"] == (name not in WITHOUT_MASKS)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.variant] * (name in LONG)) for name in COUNTS])
def test_trains_from_its_root_alone(real_data, tmp_path, name):
    masks = f"model.masks={name not in WITHOUT_MASKS}"
    run("train", *TINY, masks, f"data.root={real_data / name}", "epochs=1", "run_dir=run")
    assert "val/bbox_ap" in checkpoint(tmp_path / "run")["detfit"]["state"]["last_validation"]


@pytest.mark.parametrize(("batch", "least"), [("reported", 22), ("reported_2", 17)])
def test_reported_faults_are_read_rightly_or_refused_with_their_cause(real_data, batch, least):
    cases = json.loads((real_data / batch / "expected.json").read_text())
    cases = {name: expected for name, expected in cases.items() if "splits" in expected}
    assert len(cases) >= least
    for name, expected in cases.items():
        root, settings = real_data / batch / name / expected.get("root", ""), ()
        if name in REFUSED:
            with pytest.raises(UserError, match=expected["or_says"]):
                load(root).problems.raise_refusals()
            if not (settings := REFUSED[name]):
                continue
        dataset = settle_scaling(load(root, *settings), ("data.bands", "data.pixel_range"))
        dataset.problems.raise_refusals()
        if name in LEFT_OUT:
            assert expected["or_says"] in "".join(dataset.problems.lines()), name
            continue
        train, rows = dataset.splits["train"], dataset.splits["train"].object_rows(0)
        assert {key: [len(s), s.counts()["instances"]] for key, s in dataset.splits.items()} == expected["splits"], name
        assert list(dataset.classes) == expected.get("classes", ["thing"]), name
        np.testing.assert_allclose(sorted(train.objects.boxes[rows].tolist()), expected["boxes"], err_msg=name)
        if "mask_pixels" in expected or batch == "reported":
            pixels = [mask_of(train, row).sum() for row in rows]
            assert pixels == pytest.approx(expected.get("mask_pixels", [0]), rel=0.02), name
        if "contrast" in expected:
            grey, (x, y, width, height) = SampleReader(train, True).image(0).convert("L"), expected["boxes"][0]
            gap = grey.getpixel((x + width // 2, y + height // 2)) - grey.getpixel((0, 0))
            assert gap >= expected["contrast"], name


def test_no_source_image_lands_on_both_sides_of_the_holdout(real_data):
    dataset = load(real_data / "nanoparticles_roboflow", with_validation=True)
    train, val = (
        {source_image(s.name(p)) for p in range(len(s))} for s in (dataset.splits["train"], dataset.splits["val"])
    )
    assert val and not train & val
    assert (dataset.classes, dataset.max_detections) == (("Cube", "Octahedron", "Sphere"), 600)
