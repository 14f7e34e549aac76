"""The guarantees hold for a class at every pixel too. The data has an image that is all ignored."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import detfit
from harness import checkpoint, differences, distance, rows, run
from tests.tasks.semantic.scenes import CLASSES, IGNORED


def test_an_exact_run_has_the_same_bits_on_one_and_three_ranks_and_across_a_resume(segmenting, tmp_path):
    exact = (*segmenting, "exact=true", "micro_batch_size=1", "backbone.freeze=1", "backbone.unfreeze_at=1")
    run(*exact, "run_dir=alone")
    run(*exact, "run_dir=shared", "trainer.devices=3", "stop_at_step=6", f"save.mirror={tmp_path / 'mirror'}")
    run(
        "train",
        "resume=auto",
        "run_dir=elsewhere",
        "trainer.devices=2",
        *exact[1:],
        f"save.mirror={tmp_path / 'mirror'}",
    )
    assert differences(tmp_path / "elsewhere", tmp_path / "alone") == []
    steps = [row for row in rows(tmp_path / "alone") if "train/lr" in row]
    assert len(steps) == 8 and all(math.isfinite(row["train/loss"]) and row["train/grad_norm"] > 0 for row in steps)
    assert [row["step"] for row in rows(tmp_path / "alone") if "val/miou" in row] == [4, 8]


def test_without_exact_the_ranks_agree_to_rounding(segmenting, tmp_path):
    recipe = (*segmenting, "optim=sgd", "batch_size=5", "augment.mosaic=0.5", "augment.rotation=20", "epochs=1")
    run(*recipe, "run_dir=start", "stop_at_step=1")
    run(*recipe, "run_dir=alone", "micro_batch_size=5")
    run(*recipe, "run_dir=shared", "trainer.devices=2", "micro_batch_size=2")
    start, alone, shared = (checkpoint(tmp_path / name)["state_dict"] for name in ("start", "alone", "shared"))
    assert distance(shared, alone) < 1e-3 * distance(start, alone)


@pytest.mark.parametrize(
    "placement",
    [("trainer.devices=3", "micro_batch_size=4"), ("trainer.devices=2", "micro_batch_size=1")],
    ids=["an empty shard", "uneven shards"],
)
def test_scores_equal_scikit_learns_on_the_masks_that_predict_writes(segmenter, scenes, placement):
    run("eval", f"checkpoint={segmenter}", *placement, "run_dir=scores")
    run("predict", f"checkpoint={segmenter}", f"source={scenes / 'val'}", "run_dir=found")
    names = [file.name for file in (scenes / "val").iterdir()]
    true, predicted = (
        np.concatenate([np.ravel(Image.open(folder / name)) for name in names])
        for folder in (scenes / "valannot", Path("found/masks"))
    )
    sides = true[true != IGNORED], predicted[true != IGNORED]
    found = json.loads(Path("scores/metrics.json").read_text())
    assert found["images"] == 5 and 0.7 < found["miou"] < 1
    assert found["miou"] == pytest.approx(metrics.jaccard_score(*sides, average="macro"), abs=1e-12)
    assert found["pixel_accuracy"] == pytest.approx(metrics.accuracy_score(*sides), abs=1e-12)
    for key, score in (("iou_by_class", metrics.jaccard_score), ("dice_by_class", metrics.f1_score)):
        assert found[key] == pytest.approx(dict(zip(CLASSES, score(*sides, average=None), strict=True)), abs=1e-12)
    assert found["miou_interval"][0] < found["miou"] < found["miou_interval"][1]
    assert found["miou"] == pytest.approx(checkpoint(segmenter)["detfit"]["state"]["best_score"], abs=1e-4)


def test_a_prediction_depends_on_its_image_alone(segmenter, scenes):
    model, files = detfit.load(segmenter), sorted((scenes / "val").iterdir())
    together = model.predict(files)
    assert all(
        np.array_equal(model.predict(file)[0].labels, own.labels) for file, own in zip(files, together, strict=True)
    )
