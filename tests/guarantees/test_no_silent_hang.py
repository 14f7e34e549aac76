"""A stuck rank is named, with its phase and stack, and the job ends."""

import re
import signal
import time

import pytest

from harness import Command, checkpoint, distance, fault, rows, run

LIMIT = 4
START_AND_END = 60 if Command.always_spawn else 15  # seconds; a spawned rank has to import torch


def blamed(output):
    return re.findall(r"Rank (\d) is (?:stuck|silent)", output)


@pytest.mark.parametrize(
    ("where", "rank", "nth", "phase"),
    [
        ("set-up", 1, 1, "set-up"),
        ("loader", 2, 2, "loading"),
        pytest.param("loader", 0, 3, "loading", marks=pytest.mark.variant),
        ("step", 1, 2, "forward pass"),
        ("validation", 0, 1, "validation"),
        ("saving", 0, 1, "saving"),
    ],
)
def test_the_stuck_rank_is_named_and_not_those_that_wait(tiny, where, rank, nth, phase):
    trouble = fault("Trouble", what="hang", where=where, rank=rank, nth=nth)
    outcome = run(*tiny, *trouble, "trainer.devices=3", f"guards.hang_seconds={LIMIT}", expect=1)
    assert blamed(outcome.output) == [str(rank)]
    assert f"phase: {phase};" in outcome.output
    assert "in _hang" in outcome.output
    assert outcome.seconds < LIMIT + START_AND_END


def test_a_stuck_loader_worker_gets_its_rank_named(tiny):
    trouble = fault("Trouble", what="hang", where="loader", nth=5)
    outcome = run(*tiny, *trouble, "trainer.devices=2", "data.workers=1", f"guards.hang_seconds={LIMIT}", expect=1)
    assert blamed(outcome.output) == ["1"]
    assert "phase: loading" in outcome.output


@pytest.mark.parametrize(
    ("what", "where", "rank", "nth"),
    [
        ("die", "loader", 1, 5),
        ("lose_worker", "step", 1, 1),
        ("lose_worker", "report", 0, 1),
        ("lose_worker", "saving", 0, 1),
    ],
)
def test_a_killed_loader_worker_is_named_whatever_its_rank_is_doing(tiny, what, where, rank, nth):
    trouble = fault("Trouble", what=what, where=where, rank=rank, nth=nth)
    output = run(*tiny, *trouble, "trainer.devices=2", "data.workers=1", expect=1).output
    assert re.search(rf"error: Rank {rank} lost a loader worker: .* Killed.* lower data.workers", output)
    assert "could not be drawn" not in output
    assert "Traceback" not in output


@pytest.mark.parametrize(("ranks", "rank"), [(3, 0), pytest.param(1, 0, marks=pytest.mark.variant)])
def test_a_frozen_rank_is_named(tiny, ranks, rank):
    trouble = fault("Trouble", what="freeze", where="step", rank=rank, nth=2)
    outcome = run(*tiny, *trouble, f"trainer.devices={ranks}", f"guards.hang_seconds={LIMIT}", expect=1)
    assert blamed(outcome.output) == [str(rank)]
    assert outcome.seconds < LIMIT + START_AND_END


def test_on_a_tie_all_are_shown_and_none_is_blamed(tiny):
    trouble = fault("Trouble", what="hang", where="step", rank=-1)
    output = run(*tiny, *trouble, "trainer.devices=2", f"guards.hang_seconds={LIMIT}", expect=1).output
    assert blamed(output) == []
    assert re.findall(r"Rank (\d) \(phase: forward pass", output) == ["0", "1"]


def test_a_busy_wait_in_a_save_is_no_progress(tiny):
    trouble = fault("Trouble", what="spin", where="saving", rank=0)
    output = run(*tiny, *trouble, "stop_at_step=1", "guards.hang_seconds=2", expect=1, seconds=45).output
    assert "Rank 0 is stuck (phase: saving;" in output


def test_slow_honest_work_is_no_hang(tiny, tmp_path):
    slow = fault("SlowScoring", seconds=2 * LIMIT)
    run(*tiny, *slow, "epochs=1", "trainer.devices=2", f"guards.hang_seconds={LIMIT}", "run_dir=run")
    assert "val/segm_ap" in rows(tmp_path / "run")[-1]


def test_suspending_the_whole_job_is_no_hang(tiny, tmp_path):
    with Command(*tiny, "epochs=4", "trainer.devices=2", f"guards.hang_seconds={LIMIT}", "run_dir=run") as job:
        job.wait_until(lambda: rows(tmp_path / "run"))
        job.signal_group(signal.SIGSTOP)
        time.sleep(LIMIT + 2)
        job.signal_group(signal.SIGCONT)
        assert job.wait().code == 0


def test_an_exception_is_shown_once_as_its_ranks(tiny):
    output = run(*tiny, *fault("Trouble", what="raise", where="step", nth=2), "trainer.devices=3", expect=1).output
    assert output.count("Traceback") == output.count("ZeroDivisionError: a planted error") == 1
    assert "Rank 1 failed" in output


def test_weights_that_drift_apart_are_caught(tiny):
    output = run(*tiny, *fault("Drift"), "trainer.devices=3", "guards.checksum_every_steps=2", expect=1).output
    assert "drifted apart by step 2: the ranks [0, 2], [1] differ in rpn.head.cls_logits.bias." in output


def test_a_non_finite_loss_on_one_rank_is_skipped_by_all(tiny, tmp_path):
    recipe = (*tiny, *fault("Poison", steps=[3]), "trainer.devices=2", "save.every_steps=1", "save.keep=9")
    output = run(*recipe, "run_dir=run", "stop_at_step=3").output
    assert re.search(r"Step 3 is skipped: the loss is not finite on train/train_\d+\.png\.", output)
    before, after = checkpoint(tmp_path / "run", "step-0000002.ckpt"), checkpoint(tmp_path / "run")
    assert after["global_step"] == 3
    assert distance(before["state_dict"], after["state_dict"]) == distance(before["ema"], after["ema"]) == 0
    run(*recipe, "resume=run")
    steps = [row for row in rows(tmp_path / "run") if "train/lr" in row]
    assert ["train/skipped" in row for row in steps] == [step == 3 for step in range(1, 9)]
    assert steps[1]["train/lr"] > steps[2]["train/lr"] > steps[3]["train/lr"]


def test_several_non_finite_steps_stop_the_run_with_its_last_good_checkpoint(tiny, tmp_path):
    poison = fault("Poison", steps=[3, 4, 5, 6])
    settings = ["guards.max_nonfinite_steps=3", "save.every_steps=1", "trainer.devices=2", "run_dir=run"]
    assert "not finite in 3 steps in a row" in run(*tiny, *poison, *settings, expect=1).output
    assert checkpoint(tmp_path / "run")["global_step"] == 2


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_an_fp16_overflow_is_no_divergence_and_costs_its_step_only_under_exact(tiny, tmp_path, exact):
    settings = ["trainer.precision=16-mixed", "guards.max_nonfinite_steps=1", "batch_size=1", "image_size=32"]
    run(*tiny, *settings, f"exact={exact}", "trainer.devices=2", "stop_at_step=10", "run_dir=run")
    skipped = sum("train/skipped" in row for row in rows(tmp_path / "run"))
    scale = checkpoint(tmp_path / "run")["detfit"]["state"]["loss_scale"]
    assert 1 < scale < 2**16 and (scale == 2 ** (16 - skipped) if exact else skipped == 0)
