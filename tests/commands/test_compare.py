import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from detfit.commands import request_for
from detfit.tasks.comparison import Measured, average, difference
from detfit.tasks.evaluation import interval
from harness import run
from tests.helpers import edit_json, load


def compared(*arguments):
    output = run("compare", *arguments, "run_dir=compared").output
    content = json.loads(Path("compared/comparison.json").read_text())
    shutil.rmtree("compared")
    return content, output


def evaluated(*arguments):
    run("eval", *arguments, "run_dir=scores")
    content, predictions = (json.loads(Path(f"scores/{name}.json").read_text()) for name in ("metrics", "predictions"))
    shutil.rmtree("scores")
    return content, predictions


def test_two_runs_on_two_ranks_get_the_figures_of_eval(unbroken, trained):
    content, output = compared(f"runs=[{unbroken},{trained}]", "trainer.devices=2")
    metrics, _ = evaluated(f"checkpoint={trained}", f"baseline={unbroken}")
    first, second = content["groups"]
    for name in ("bbox_ap", "segm_ap"):
        own, paired = second["scores"][name], metrics["baseline"][name]
        assert own["score"] == pytest.approx(metrics[name]) and own["score"] > 0.1
        assert own["by_class"] == pytest.approx(metrics[f"{name}_by_class"])
        assert own["interval"] == pytest.approx(metrics[f"{name}_interval"])
        assert own["baseline"]["difference"] == pytest.approx(paired["difference"])
        assert own["baseline"]["interval"] == pytest.approx(paired["interval"])
    assert (first["settings"]["epochs"], second["settings"]["epochs"], second["data"]) == ([2], [25], {})
    assert "better" in output and "epochs=25" in output and "too few images" in output


def test_folds_are_pooled_with_each_image_from_the_model_that_held_it_out(trained, tiny, shapes, tmp_path):
    """The runs start from a model that finds something, on images that it has not seen."""
    root = tmp_path / "data"
    shutil.copytree(shapes / "val", root / "images")
    shutil.copy(shapes / "annotations/instances_val.json", root / "annotations.json")
    folds = ("--multirun", "data.folds=3", "data.fold=0,1,2", f"init_from={trained}")
    run(*tiny, *folds, "data.root=data", "epochs=1", "model.score_threshold=0.02", "run_dir=folds")
    content, output = compared("runs=folds")
    (group,) = content["groups"]
    by_fold = [evaluated(f"checkpoint=folds/{fold}") for fold in range(3)]
    assert content["images"] == sum(metrics["images"] for metrics, _ in by_fold) == 9 and "pooled" in output

    Path("all.json").write_text(json.dumps([row for _, rows in by_fold for row in rows]))
    run("eval", "annotations=data/annotations.json", "predictions=all.json", "run_dir=all")
    own, scores = group["scores"]["segm_ap"], [metrics["segm_ap"] for metrics, _ in by_fold]
    assert own["score"] == pytest.approx(json.loads(Path("all/metrics.json").read_text())["segm_ap"]) and own["score"]
    assert (own["mean"], own["spread"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))

    content, _ = compared("runs=[folds/0,folds/1]")
    assert (content["images"], content["images_left_out"]) == (9 - by_fold[2][0]["images"], by_fold[2][0]["images"])


def test_folds_set_a_datasets_own_validation_split_aside_which_then_serves_to_compare_with_other_runs(tiny, unbroken):
    run(*tiny, "data.folds=2", "epochs=1", "trainer.limit_train_batches=1", "run_dir=fold")
    assert evaluated("checkpoint=fold")[0]["images"] == 7
    content, _ = compared(f"runs=[{unbroken},fold]")
    assert (content["split"], content["images"], content["groups"][1]["pooled"]) == ("val", 9, False)


def test_a_released_run_its_exports_and_a_new_run_from_its_recipe(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "released/060ddda", tmp_path, dirs_exist_ok=True)
    run("train", "recipe=finished", "data.root=data", "epochs=1", "run_dir=again")
    content, _ = compared("runs=[finished,model.safetensors,model.onnx,again]", "data.root=data")
    old, weights, graph, again = content["groups"]
    assert weights["scores"]["bbox_ap"]["score"] == old["scores"]["bbox_ap"]["score"]
    assert graph["scores"]["bbox_ap"]["score"] == pytest.approx(old["scores"]["bbox_ap"]["score"], abs=0.02)
    assert (graph["settings"]["epochs"], again["settings"]["epochs"]) == ([], [1])


def test_what_cannot_be_compared_is_refused(unbroken, trained, shapes, tmp_path):
    def refusal(*arguments):
        return run("compare", *arguments, expect=2).output

    both = f"runs=[{unbroken},{trained}]"
    assert "two runs or more" in refusal(f"runs={trained}")
    assert "nowhere does not exist" in refusal(f"runs=[{trained},nowhere]")
    shutil.copytree(shapes / "train", tmp_path / "seen/images")
    shutil.copy(shapes / "annotations/instances_train.json", tmp_path / "seen/annotations.json")
    assert len(load("seen").splits["train"]) == 14 and "would mean nothing" in refusal(both, "data.root=seen")
    for file in (shutil.copytree(shapes, tmp_path / "renamed") / "annotations").iterdir():
        edit_json(file, lambda content: [own.update(name=f"other {own['id']}") for own in content["categories"]])
    assert "matched by name" in refusal(both, "data.root=renamed")
    assert "already holds a run" in refusal(both, f"run_dir={trained}") and not Path("runs").exists()


@pytest.mark.parametrize(
    "typed", ["[007,données (1)]", "007, données (1)", "['007','données (1)']", "[007/,données (1),]"]
)
def test_runs_are_taken_as_typed(typed):
    assert [run.rstrip("/") for run in request_for("compare", [f"runs={typed}"]).command_values["runs"]] == [
        "007",
        "données (1)",
    ]


def test_seeds_that_disagree_widen_the_interval():
    luck = np.random.default_rng(0).normal(0, 0.05, 1000)

    def group(scores, number):
        return average([Measured(score, score + luck, {"cat": score, "dog": None}) for score in scores], number)

    steady, shaky = group([0.52, 0.52, 0.52], 1), group([0.42, 0.52, 0.62], 1)
    assert shaky.score == pytest.approx(0.52) and shaky.by_class == {"cat": pytest.approx(0.52), "dog": None}
    assert interval(steady.resampled)[0] < 0.5 and difference(steady, group([0.5], 0)).beyond_luck
    assert not difference(shaky, group([0.5], 0)).beyond_luck
