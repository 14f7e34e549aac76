"""With several sources, a class that one does not label is neither penalised nor scored on its images."""

import shutil
from dataclasses import replace

import pytest
import torch

from detfit.config.compose import compose
from detfit.datasets.coco_json import truth_rows
from detfit.datasets.intake import load_dataset
from detfit.loading.batches import TrainingBatches
from detfit.loading.samples import SampleReader
from detfit.loading.step_plan import Sharding, StepPlan, Timeline
from detfit.models.build import ModelSpec, build_detector, describe_network
from detfit.models.synthetic import synthetic_batch
from detfit.structures.geometry import Resize
from detfit.tasks.instances.evaluation import score_split
from harness import TINY, checkpoint, run
from tests import tiny_hub
from tests.helpers import CLASSES, USER_CODE, edit_json

SOURCES = "data.sources=[{root:all},{root:some}]"


@pytest.fixture
def sources(shapes, tmp_path):
    """The same images twice. `some` has no labels for the triangles that it shows."""

    def without_triangles(content):
        content["categories"] = [row for row in content["categories"] if row["id"] != 9]
        content["annotations"] = [row for row in content["annotations"] if row["category_id"] != 9]

    shutil.copytree(shapes, tmp_path / "all")
    for file in (shutil.copytree(shapes, tmp_path / "some") / "annotations").iterdir():
        edit_json(file, without_triangles)


@pytest.mark.parametrize("setting", ["data.undeclared_classes=ignore", "data.undeclared_classes=background"])
def test_finding_an_unlabelled_object_is_no_false_alarm(sources, setting):
    dataset = load_dataset(compose([SOURCES, setting, "data.classes=[triangle,disc]"]).config.data)
    complete = [row for row in truth_rows(dataset.splits["val"], False) if row["image_id"] < 9]
    found = [row | {"image_id": row["image_id"] + 9 * n, "score": 0.5 + n / 4} for n in (0, 1) for row in complete]
    metrics = score_split(dataset, "val", found, list(range(18)), ["bbox"], "hotcoco").as_json()
    ignored = setting.endswith("ignore")
    assert metrics["bbox_ap_by_class"] == pytest.approx({"triangle": 1 if ignored else 0.5, "disc": 1})
    assert (metrics["best_f1"] == 1) == ignored
    assert dataset.unlabelled_classes == ({"some": ["triangle"]} if ignored else {})


@pytest.mark.parametrize("mosaic", [0, 1])
def test_each_sample_knows_what_is_unlabelled_in_it(sources, mosaic):
    config = compose([*TINY, SOURCES, f"augment.mosaic={mosaic}"]).config
    split = load_dataset(config.data).splits["train"]
    plan, sharding = StepPlan(split, 0, 28, Timeline(1, 1)), Sharding(1, 28, whole_passes=False)
    (batch,) = TrainingBatches(SampleReader(split, True), plan, sharding, 0, Resize("longest", 64), config.augment, 0)[
        0
    ].batches
    flagged = [
        position
        for part in batch.parts(5)
        for position, own in zip(part.positions, part.unlabelled, strict=True)
        if own == {2}
    ]
    assert set(flagged) >= set(range(14, 28)) and (len(flagged) > 14) == bool(mosaic)


@pytest.mark.parametrize("family", ["rcnn", *tiny_hub.BUILDERS])
def test_an_unlabelled_class_gets_no_gradient_from_the_background(tmp_path, family):
    settings = TINY
    if family != "rcnn":
        tiny_hub.save(family, tmp_path / "hub")
        settings = [f"model={family}", "model.name=hub"]
    config = compose(settings).config
    model = build_detector(config, ModelSpec(CLASSES, [], 100, 2.0, describe_network(config))).train()
    biases = {
        name: rows.before for name, rows in model.class_rows().items() if name.endswith("bias") and rows.each == 1
    }

    def gradients(counts, unlabelled):
        """(heads, classes)"""
        batch = synthetic_batch(counts, Resize("stretch", 64, model.pad_multiple), 2, config.model.masks)
        torch.manual_seed(0)
        loss = sum(term.sum() for term in model.losses(replace(batch, unlabelled=unlabelled)).values())
        found = torch.autograd.grad(loss, [model.get_parameter(name) for name in biases], materialize_grads=True)
        return torch.stack([own[first : first + 3] for own, first in zip(found, biases.values(), strict=True)])

    ignoring = gradients([0, 0], [frozenset([2])] * 2)
    assert not ignoring[:, 2].any() and ignoring[:, :2].sum(dim=0).gt(0).all()
    assert gradients([0, 0], [frozenset([2]), frozenset()])[:, 2].sum() > 0
    # A labelled object is known to be no other class.
    assert 0 < gradients([2, 1], [frozenset([2])] * 2)[:, 2].sum() < gradients([2, 1], ())[:, 2].sum()
    assert torch.equal(gradients([2, 1], [frozenset()] * 2), gradients([2, 1], ()))


def test_the_bits_are_the_same_on_any_rank_count(sources, tmp_path):
    recipe = ("train", *TINY, SOURCES, "epochs=1", "exact=true", "micro_batch_size=2", "val.loss=true")
    assert "some does not label triangle" in run(*recipe, "run_dir=one").output
    run(*recipe, "trainer.devices=2", "run_dir=two")
    run(*recipe, "data.undeclared_classes=background", "run_dir=background")
    one, two, background = (checkpoint(tmp_path / name)["state_dict"] for name in ("one", "two", "background"))
    torch.testing.assert_close(one, two, rtol=0, atol=0)
    triangle = [weights["model.roi_heads.box_predictor.cls_score.bias"][3] for weights in (one, background)]
    assert triangle[0] > triangle[1]


def test_a_model_that_cannot_ignore_them_is_refused(sources):
    output = run("train", *USER_CODE, "model=branching", SOURCES, "epochs=1", "run_dir=run", expect=2).output
    assert "data.undeclared_classes=background" in output and "would learn them as background" in output
