"""Every image is scored once, on uneven or empty shards, with pycocotools' numbers."""

import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detfit.tasks.instances.metrics.scoring import METRIC_NAMES
from harness import checkpoint, rows, run
from tests.helpers import USER_CODE, edit_json


def evaluate(trained, folder, ranks, *settings):
    run(
        "eval",
        f"checkpoint={trained}/checkpoints/best.ckpt",
        f"trainer.devices={ranks}",
        f"run_dir={folder}",
        *settings,
    )
    return [json.loads((folder / name).read_text()) for name in ("metrics.json", "predictions.json")]


def with_val_images(shapes, root, positions):
    def keep(content):
        content["images"] = [content["images"][position] for position in positions]
        ids = {image["id"] for image in content["images"]}
        content["annotations"] = [item for item in content["annotations"] if item["image_id"] in ids]

    edit_json(shutil.copytree(shapes, root) / "annotations/instances_val.json", keep)
    return f"data.root={root}"


def test_any_rank_count_gives_the_metrics_of_training_and_of_pycocotools(trained, shapes, tmp_path):
    metrics, predictions = evaluate(trained, tmp_path / "1", 1)
    assert metrics["images"] == 9
    assert metrics["segm_ap50"] > 0.02, "a model that finds nothing would prove nothing"
    assert metrics["segm_ap"] == pytest.approx(rows(trained)[-1]["val/segm_ap"], abs=1e-9)
    for ranks in (2, 3):
        assert evaluate(trained, tmp_path / str(ranks), ranks) == [metrics, predictions]

    truth = COCO(shapes / "annotations/instances_val.json")
    for kind in ("bbox", "segm"):
        oracle = COCOeval(truth, truth.loadRes(str(tmp_path / "3/predictions.json")), kind)
        oracle.evaluate(), oracle.accumulate(), oracle.summarize()
        ours = [metrics[f"{kind}_{name}"] for name in METRIC_NAMES]
        assert [-1 if value is None else value for value in ours] == pytest.approx(list(oracle.stats), abs=1e-12)


def test_a_rank_with_only_an_empty_image_and_a_rank_with_none(trained, shapes, tmp_path):
    settings = (with_val_images(shapes, tmp_path / "data", [0, 7]), "micro_batch_size=1")
    alone = evaluate(trained, tmp_path / "1", 1, *settings)
    assert alone[0]["images"] == 2
    assert evaluate(trained, tmp_path / "3", 3, *settings) == alone


def test_a_rank_without_predictions(trained, tmp_path):
    _, predictions = evaluate(trained, tmp_path / "all", 1)
    threshold = sorted(row["score"] for row in predictions)[-2]
    settings = (f"model.score_threshold={threshold}", "micro_batch_size=1")
    alone = evaluate(trained, tmp_path / "1", 1, *settings)
    assert 1 <= len(alone[1]) <= 2
    assert evaluate(trained, tmp_path / "3", 3, *settings) == alone


def test_validation_during_training_with_more_ranks_than_images(tiny, shapes, tmp_path):
    data = with_val_images(shapes, tmp_path / "data", [0])
    run(*tiny, data, "trainer.devices=3", "guards.hang_seconds=30", "run_dir=run")
    assert [row["step"] for row in rows(tmp_path / "run") if "val/segm_ap" in row] == [4, 8]


def test_a_model_that_finds_nothing_scores_zero(shapes, tmp_path):
    recipe = "model=branching", f"data.root={shapes}", "epochs=1", "batch_size=16"
    run("train", *USER_CODE, *recipe, "trainer.devices=2", "run_dir=run")
    assert rows(tmp_path / "run")[-1]["val/bbox_ap"] == 0
    assert checkpoint(tmp_path / "run", "best.ckpt")["global_step"] == 1


def test_an_image_gets_the_same_detections_alone_as_beside_other_shapes(trained, shapes, tmp_path):
    images = json.loads((shapes / "annotations/instances_val.json").read_text())["images"]
    position = next(n for n, image in enumerate(images) if image["width"] > image["height"])
    size = "image_size=160"  # where the shapes are padded differently
    _, together = evaluate(trained, tmp_path / "together", 1, size, "micro_batch_size=9")
    _, alone = evaluate(trained, tmp_path / "alone", 1, size, with_val_images(shapes, tmp_path / "data", [position]))
    beside = [row for row in together if row["image_id"] == images[position]["id"]]
    assert len(alone) == len(beside) > 0
    for key, tolerance in (("score", 1e-4), ("bbox", 1e-2)):
        assert [row[key] for row in alone] == [pytest.approx(row[key], abs=tolerance) for row in beside]
