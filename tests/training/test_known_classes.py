"""A whole detector on classes that it finds already, under other names."""

import shutil

import pytest

from detfit.commands import request_for
from detfit.planning.detectors import rate_for_known_classes
from detfit.training.setup.new_run import new_run
from tests.helpers import downloading, edit_json


@pytest.mark.parametrize(
    ("steps", "mean_score", "rate"), [(32, 0.7, 1e-5), (400, 0.7, 4e-5), (1000, 0.7, None), (32, 0.3, None)]
)
def test_only_a_short_run_on_known_classes_has_a_lower_rate(steps, mean_score, rate):
    assert rate_for_known_classes(1e-4, steps, mean_score).values.get("optim.lr") == rate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        (["data.classes=[walker]"], 5e-6),
        (["data.classes=[walker]", "optim.lr=1e-4"], 1e-4),
        (["data.classes=[walker,runner]"], 5e-5),  # both start as the model's person, and have to be told apart
    ],
)
def test_detr_starts_walkers_as_its_persons_and_keeps_to_a_low_rate(real_data, tmp_path, settings, rate):
    def rename(content):
        (person,) = (record for record in content["categories"] if record["name"] == "person")
        person["name"] = "walker"
        content["categories"].append({"id": 100, "name": "runner"})
        for record in [record for record in content["annotations"] if record["category_id"] == person["id"]][::9]:
            record["category_id"] = 100

    shutil.copytree(real_data / "coco_tiny", tmp_path / "data", copy_function=shutil.copyfile)
    for file in tmp_path.glob("data/annotations/instances_*.json"):
        edit_json(file, rename)
    request = request_for("train", ["data.root=data", "model=detr", "image_size=384", "epochs=1", *settings])
    with downloading():
        config = new_run(request, on_gpu=False).config
    assert ("walker", "person") in config.init_classes and config.optim.lr == rate
