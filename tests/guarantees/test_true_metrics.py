"""Metrics are merged by name and weighted by their counts."""

from statistics import mean

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import checkpoint, fault, rows, run


def test_ranks_log_different_keys_in_any_order_or_none(tiny, tmp_path):
    run(*tiny, *fault("RankKeys"), "epochs=1", "trainer.devices=3", "val.monitor=val/mine", "run_dir=run")
    *steps, validation = rows(tmp_path / "run")
    assert [(row["a"], row["b"], row["c"]) for row in steps] == [(1, 2, (3 * 10 + 20) / 4)] * 4
    assert validation["val/mine"] == checkpoint(tmp_path / "run")["detfit"]["state"]["best_score"] == 7
    assert validation["late"] == 5


def test_tensorboard_shows_the_numbers_of_metrics_jsonl_even_after_a_kill(tiny, tmp_path):
    trouble = fault("Trouble", what="die", where="saving", rank=0, nth=2)
    run(*tiny, *trouble, "logger=tensorboard", "save.every_steps=2", "run_dir=run", expect=1)
    run("train", "resume=run", "+callbacks.Trouble=null", "trainer.devices=2")
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    logged = rows(tmp_path / "run")
    for key in {key for row in logged for key in row} - {"step", "epoch"}:
        expected = [(row["step"], pytest.approx(row[key], rel=1e-6)) for row in logged if key in row]
        assert [(event.step, event.value) for event in board.Scalars(key)] == expected, key


@pytest.mark.parametrize(
    "name", ["val/best_f1", pytest.param("val/bbox_ap/disc", marks=pytest.mark.variant), "train/loss_mask"]
)
def test_any_logged_name_can_be_monitored_and_a_steps_is_its_epochs_mean(tiny, tmp_path, name):
    run(*tiny, "epochs=1", f"val.monitor={name}", "run_dir=run")
    values = [row[name] for row in rows(tmp_path / "run") if name in row]
    assert checkpoint(tmp_path / "run", "best.ckpt")["detfit"]["state"]["best_score"] == pytest.approx(mean(values))


def test_lightnings_learning_rate_monitor_works_on_two_ranks_and_across_a_resume(tiny, tmp_path):
    command = (*tiny, "+callbacks.lr._target_=lightning.pytorch.callbacks.LearningRateMonitor", "trainer.devices=2")
    command += ("+callbacks.lr.logging_interval=step", "optim.backbone_lr_scale=1", "resume=auto", "run_dir=run")
    run(*command, "stop_at_step=1")
    run(*command, "logger=tensorboard", "stop_at_step=4")
    logged = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("lr-AdamW/pg1")
    rates = [(row["step"] - 1, pytest.approx(row["train/lr"])) for row in rows(tmp_path / "run") if "train/lr" in row]
    assert len(logged) == 3 and [(event.step, event.value) for event in logged] == rates[1:]
