"""Checkpoints on disk, and what a resume accepts."""

import shlex
import shutil

import pytest
import torch
import yaml

from harness import Command, checkpoint, fault, rows, run
from tests.helpers import edit_json, own_backbone, truncate


@pytest.fixture(scope="module")
def _stopped(tiny, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("stopped")
    run(*tiny, f"run_dir={run_dir}", "save.every_steps=1", "save.keep=3", "stop_at_step=6")
    return run_dir


@pytest.fixture
def stopped(_stopped, tmp_path):
    """A run stopped at step 6 of 8, and moved to ./run."""
    return shutil.copytree(_stopped, tmp_path / "run")


def steps(run_dir):
    return [row["step"] for row in rows(run_dir) if "train/lr" in row]


def test_what_a_run_folder_holds(stopped):
    names = sorted(path.name for path in (stopped / "checkpoints").iterdir())
    assert names == ["best.ckpt", "last.ckpt", "step-0000004.ckpt", "step-0000005.ckpt", "step-0000006.ckpt"]
    content = checkpoint(stopped)
    assert (content["global_step"], content["detfit"]["format_version"]) == (6, 2)
    assert yaml.safe_load((stopped / "config.yaml").read_text()) == content["detfit"]["config"]
    assert not torch.equal(
        content["ema"]["rpn.head.cls_logits.bias"], content["state_dict"]["model.rpn.head.cls_logits.bias"]
    )


def test_one_command_serves_every_restart(tiny, tmp_path):
    command = (*tiny, "resume=auto", "run_dir=run")
    run(*command, "stop_at_step=3")
    run(*command, "trainer.devices=2")
    assert "already finished" in run(*command).output
    assert steps(tmp_path / "run") == list(range(1, 9))
    assert "Add run_dir" in run(*tiny, "resume=auto", expect=2).output


def test_a_new_run_never_overwrites_an_old_one(tiny, stopped):
    assert "already holds a run" in run(*tiny, "run_dir=run", expect=2).output
    assert checkpoint(stopped)["global_step"] == 6


def test_a_moved_dataset_works(stopped, shapes, tmp_path):
    shutil.copytree(shapes, tmp_path / "moved")
    assert "changed data.root" in run("train", "resume=run", "data.root=moved").output
    assert steps(stopped) == list(range(1, 9))


def test_a_changed_recipe_is_refused_with_the_differences(stopped):
    output = run("train", "resume=run", "batch_size=8", "optim.lr=0.5", "epochs=1", expect=2).output
    assert all(line in output for line in ("batch_size: 4 -> 8", "optim.lr: 0.002 -> 0.5", "epochs: 2 -> 1"))


def test_changed_data_is_refused_unless_allowed_and_changed_classes_always(stopped, shapes, tmp_path):
    annotations = shutil.copytree(shapes, tmp_path / "data") / "annotations/instances_train.json"
    edit_json(annotations, lambda content: content["annotations"][0].update(area=1))
    assert "the same counts, but other" in run("train", "resume=run", "data.root=data", expect=2).output
    edit_json(annotations, lambda content: content.update(images=content["images"][:9]))
    assert "train: images 14 -> 9" in run("train", "resume=run", "data.root=data", expect=2).output
    run("train", "resume=run", "data.root=data", "allow_data_change=true", "stop_at_step=7")
    run("train", "resume=run")
    assert steps(stopped) == list(range(1, 10))  # the second epoch starts over at step 6, with three steps
    edit_json(annotations, lambda content: content["categories"][0].update(name="ball"))
    assert "classes changed" in run("train", "resume=run", "epochs=3", "allow_data_change=true", expect=2).output


def test_more_epochs_extend_a_finished_run_and_say_what_the_schedule_does(stopped):
    run("train", "resume=run")
    assert "now ends at step 12, not 8. The schedule is stretched" in run("train", "resume=run", "epochs=3").output
    rates = [row["train/lr"] for row in rows(stopped) if "train/lr" in row]
    assert len(rates) == 12 and rates[7] < rates[8] > rates[11] > 0


def test_an_older_checkpoint_needs_a_new_folder_and_takes_its_history_along(stopped, tmp_path):
    older = "resume=run/checkpoints/step-0000005.ckpt"
    assert "behind that run's newest checkpoint at step 6" in run("train", older, expect=2).output
    run("train", older, "run_dir=branch", "stop_at_step=6")
    assert rows(tmp_path / "branch") == rows(stopped)
    assert checkpoint(tmp_path / "branch", "best.ckpt")["global_step"] == 4


def test_damaged_checkpoints_are_named_and_auto_falls_back(stopped):
    truncate(stopped / "checkpoints/last.ckpt")
    with (stopped / "checkpoints/step-0000006.ckpt").open("r+b") as file:
        file.seek(1_000_000)
        file.write(b"flipped")
    assert "last.ckpt is damaged" in run("train", "resume=run/checkpoints/last.ckpt", expect=2).output
    output = run("train", "resume=auto", "run_dir=run").output
    assert all(text in output for text in ("last.ckpt is damaged", "step-0000006.ckpt is damaged", "at step 5."))
    assert steps(stopped) == list(range(1, 9))


def test_a_folder_of_damaged_checkpoints_is_not_started_afresh(stopped):
    for path in (stopped / "checkpoints").iterdir():
        truncate(path)
    assert "Every checkpoint" in run("train", "resume=auto", "run_dir=run", expect=2).output
    assert len(steps(stopped)) == 6


def test_a_newer_format_is_refused(stopped):
    content = checkpoint(stopped)
    content["detfit"]["format_version"] = 99
    torch.save(content, stopped / "checkpoints/last.ckpt")
    assert "Upgrade detfit" in run("train", "resume=run", expect=2).output


def test_a_full_disk_does_not_cost_the_previous_checkpoint(stopped):
    trouble = fault("Trouble", what="fill_disk", where="saving", rank=0)
    output = run("train", "resume=run", "guards.outage_seconds=0.3", *trouble, expect=1).output
    assert "What was saved before is intact" in output and "Traceback" not in output
    assert checkpoint(stopped)["global_step"] == 6
    assert list(stopped.glob("checkpoints/.*")) == []


def test_two_runs_cannot_write_one_folder_and_the_lock_dies_with_its_process(tiny, tmp_path):
    command = (*tiny, "epochs=500", "resume=auto", "run_dir=run")
    with Command(*command) as first:
        first.wait_until((tmp_path / "run/checkpoints/last.ckpt").exists)
        assert f"in use by another run (pid {first.pid}" in run(*command, expect=2).output
    run(*command, f"stop_at_step={checkpoint(tmp_path / 'run')['global_step'] + 5}")


def test_code_named_only_in_a_checkpoint_needs_trust_and_the_message_has_the_command(tiny, tmp_path):
    run(*tiny, *own_backbone(), "run_dir=my run", "stop_at_step=2")
    output = run("train", "resume=my run", "trainer.devices=2", expect=2).output
    assert "plugins.Convs" in output
    run(*shlex.split(output.splitlines()[-1])[3:])
    assert checkpoint(tmp_path / "my run")["global_step"] == 8
