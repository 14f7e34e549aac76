"""Metrics are merged by name and weighted by their counts."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import checkpoint, fault, rows, run


def test_ranks_log_different_keys_in_any_order_or_none(tiny, tmp_path):
    run(*tiny, *fault("RankKeys"), "epochs=1", "trainer.devices=3", "val.monitor=val/mine", "run_dir=run")
    *steps, validation = rows(tmp_path / "run")
    assert [(row["a"], row["b"], row["c"]) for row in steps] == [(1, 2, (3 * 10 + 20) / 4)] * 4
    assert validation["val/mine"] == checkpoint(tmp_path / "run")["detfit"]["state"]["best_score"] == 7


def test_tensorboard_shows_the_numbers_of_metrics_jsonl_even_after_a_kill(tiny, tmp_path):
    trouble = fault("Trouble", what="die", where="saving", rank=0, nth=2)
    run(*tiny, *trouble, "logger=tensorboard", "save.every_steps=2", "run_dir=run", expect=1)
    run("train", "resume=run", "+callbacks.Trouble=null", "trainer.devices=2")
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    logged = rows(tmp_path / "run")
    for key in {key for row in logged for key in row} - {"step", "epoch"}:
        expected = [(row["step"], pytest.approx(row[key], rel=1e-6)) for row in logged if key in row]
        assert [(event.step, event.value) for event in board.Scalars(key)] == expected, key
