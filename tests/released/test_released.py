"""What a release stored keeps opening."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors
import torch

import detfit
from detfit.commands import export, request_for
from detfit.config.checking import flatten, missing_keys, nest
from detfit.config.compose import compose, group_options
from detfit.config.secrets import leaves
from detfit.runs import migrations
from detfit.runs.checkpoints import read_checkpoint
from detfit.runs.folder import run_in
from detfit.runs.mirror import Mirror
from harness import checkpoint, distance, rows, run
from tests.helpers import with_its_task
from tests.runs.stores import snapshot

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/command.json"))
NO_MIRROR = "save.mirror=null"  # the stored one lay on the machine that made the run


def read(path):
    return json.loads(path.read_text())


def command_of(release):
    """Less its experiment, which need not exist any more."""
    return [setting for setting in read(release / "command.json") if not setting.startswith("+experiment")]


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """A copy, in the current folder."""
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_there_are_releases():
    assert {"c3dfa86", "060ddda"} <= {path.name for path in RELEASES}


# No release had segmenters, so no older run is one.
OPTIONS = [f"{group}={name}" for group in ("model", "logger") for name in group_options(group)]


@pytest.mark.parametrize("option", [option for option in OPTIONS if with_its_task(option) == [option]])
def test_every_newer_key_has_a_value_for_older_runs(option):
    """The oldest run has the keys that all options shared then. Of its own group, an option needs every key."""
    oldest = flatten(checkpoint(Path(__file__).parent / "c3dfa86/finished")["detfit"]["config"])
    today = flatten(compose([option]).config.plain())
    kind = f"{option.partition('=')[0]}."
    is_other_kind = today[f"{kind}kind"] != oldest[f"{kind}kind"]
    stored = {key: value for key, value in today.items() if key in oldest or (is_other_kind and key.startswith(kind))}
    assert missing_keys(migrations.migrate_config(nest(stored))) == []


def test_a_key_that_a_checkpoint_lacks_gets_its_old_value_where_it_belongs(release, monkeypatch):
    content = checkpoint(release / "finished")
    del content["detfit"]["config"]["model"]["refine_boxes"], content["detfit"]["config"]["guards"]
    torch.save(content, release / "older.ckpt")
    with pytest.raises(detfit.UserError, match=r"model\.refine_boxes is missing"):
        detfit.load("older.ckpt")
    added = {"model.refine_boxes": True, "guards": compose([]).config.plain()["guards"], "model.auxiliary_loss": False}
    monkeypatch.setattr(migrations, "ADDED_KEYS", migrations.ADDED_KEYS | added)
    model = read_checkpoint(release / "older.ckpt").config["model"]
    assert model["refine_boxes"] is True and "auxiliary_loss" not in model
    assert detfit.load("older.ckpt").classes == ["disc", "square", "triangle"]


def test_a_stopped_run_ends_as_it_did_then_when_its_command_is_repeated_on_more_ranks(release):
    start = checkpoint(release / "stopped")["state_dict"]
    run("train", *command_of(release), "run_dir=stopped", "resume=auto", "trainer.devices=2", NO_MIRROR)
    # Not the same bits: those hold for one kind of processor only.
    assert rows(release / "stopped") == [pytest.approx(row, rel=2e-3, abs=1e-9) for row in rows(release / "finished")]
    weights, expected = (checkpoint(release / name)["state_dict"] for name in ("stopped", "finished"))
    assert distance(weights, expected) < 0.02 * distance(start, expected)
    assert "Best-F1 threshold" in (release / "stopped/report.html").read_text()


def test_a_finished_run_is_finished_and_can_be_extended(release):
    assert "already finished" in run("train", "resume=finished").output
    run("train", "resume=finished", "data.root=data", "epochs=41")
    assert checkpoint(release / "finished")["global_step"] == 82


@pytest.mark.parametrize("model", ["finished/checkpoints/last.ckpt", "model.safetensors"])
def test_eval_gives_the_numbers_of_then(release, model):
    run("eval", f"checkpoint={model}", "data.root=data", "trainer.devices=2", "run_dir=again")
    metrics, expected = (leaves(read(release / name / "metrics.json")) for name in ("again", "eval"))
    assert expected["segm_ap"] > 0.1 and {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("model", ["finished/checkpoints/last.ckpt", "model.safetensors"])
def test_predictions_are_those_of_then(release, model):
    predictor, expected = detfit.load(model, device="cpu"), read(release / "predict/predictions.json")
    images = sorted((release / "data/val").iterdir())
    predictions = predictor.predict(images, predictor.threshold - 1e-4)  # one of the scores is the threshold
    found = [row for number, prediction in enumerate(predictions, 1) for row in prediction.to_coco(number)]
    assert len(found) == len(expected) > 0
    for row, old in zip(found, expected, strict=True):
        assert (row["image_id"], row["category_id"]) == (old["image_id"], old["category_id"])
        assert [row["score"], *row["bbox"]] == pytest.approx([old["score"], *old["bbox"]], abs=0.01)


def test_a_password_that_a_release_stored_is_not_exported(release):
    content = checkpoint(release / "finished")
    content["detfit"]["config"]["logger"] = {"kind": "mlflow", "experiment": "a", "tracking_uri": "http://a:hunter2@b"}
    torch.save(content, release / "old.ckpt")
    export.run(request_for("export", ["checkpoint=old.ckpt", "output=new.safetensors"]))
    with safetensors.safe_open(release / "new.safetensors", "pt") as file:
        assert "hunter2" not in file.metadata()["detfit"]


def test_a_stored_run_gets_one_identity_in_its_folder_its_checkpoints_and_its_export(release):
    own = run_in(release / "finished")
    assert own != run_in(release / "stopped") and own.parent is None
    for file in ("finished/checkpoints/best.ckpt", "model.safetensors"):
        assert read_checkpoint(release / file).run == own
    (release / "finished").rename("moved")
    run("train", "resume=moved", "data.root=data", "epochs=41")
    assert read(release / "moved/run.json")["id"] == checkpoint(release / "moved")["detfit"]["run"]["id"] == own.id


@pytest.mark.parametrize("release", [path for path in RELEASES if (path / "mirror").exists()], indirect=True)
@pytest.mark.parametrize("folder", ["stopped", "lost"])
def test_a_stored_mirror_is_its_own_runs_alone(release, folder):
    command, before = (
        ("train", *command_of(release), "resume=auto", "save.mirror=mirror"),
        snapshot("mirror"),
    )
    own = run_in(release / "stopped")
    assert f"holds a run, {own.id}" in run(*command, "run_dir=finished", expect=2).output
    assert snapshot("mirror") == before and detfit.load(f"file://{release}/mirror").classes[0] == "disc"
    assert "at step 77" in run(*command, f"run_dir={folder}").output
    mirror = Mirror(f"file://{release}/mirror")
    assert mirror.run() == run_in(release / folder) == own and mirror.position().step == 80


@pytest.mark.parametrize("change", [{"init_from": "/first.ckpt"}, {"epochs": 50}, {"run_dir": "/other"}])
def test_stored_runs_that_differ_in_little_get_different_identities(release, change):
    content = checkpoint(release / "finished")
    content["detfit"]["config"] |= change
    content["detfit"]["typed_keys"].append("logger={_target_:a.B,token:hunter2}")
    torch.save(content, release / "other.ckpt")
    other = read_checkpoint(release / "other.ckpt")
    assert other.run != run_in(release / "finished") and "hunter2" not in str(other.typed_keys)
