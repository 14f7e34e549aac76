import json
from pathlib import Path

import pytest

from harness import run


def test_folds_of_a_segmenter_are_pooled_and_compared(segmenting, segmenter):
    run(*segmenting, "--multirun", "data.folds=2", "data.fold=0,1", "epochs=1", "run_dir=folds")
    run("compare", "runs=folds", "run_dir=pooled")
    run("compare", f"runs=[folds,{segmenter}]", "run_dir=compared")
    run("eval", f"checkpoint={segmenter}", "run_dir=scores")
    pooled, compared = (json.loads(Path(name, "comparison.json").read_text()) for name in ("pooled", "compared"))
    metrics = json.loads(Path("scores/metrics.json").read_text())
    assert pooled["groups"][0]["pooled"] and pooled["images_left_out"] == 0
    folds, trained = (group["scores"]["miou"] for group in compared["groups"])
    assert trained["score"] == pytest.approx(metrics["miou"]) and trained["by_class"] == metrics["iou_by_class"]
    assert trained["baseline"]["difference"] == pytest.approx(metrics["miou"] - folds["mean"])
    assert "miou by class" in Path("compared/report.html").read_text()
