"""A rank that runs out of memory goes on with smaller passes."""

from pathlib import Path

import pytest

from detfit.doctor.comparing import deviations
from harness import checkpoint, fault, rows, run
from tests.helpers import initial_weights

RUN = Path("run")


def shrinks():
    return [row for row in rows(RUN, "system.jsonl") if row["event"] == "out_of_memory"]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.variant)])
def test_failures_at_random_on_single_ranks_change_nothing_but_the_rounding(tiny, ranks):
    command = (*tiny, "batch_size=14", "epochs=5", "val.every_epochs=5", "optim=sgd")
    run(*command, "run_dir=unbroken")
    output = run(*command, *fault("ShortOfMemory", probability=0.4), f"trainer.devices={ranks}", "run_dir=run").output
    assert all(f"planted in {where}" in output for where in ("forward", "backward", "validation"))
    assert {row["rank"] for row in shrinks()} == set(range(ranks)) and "ran out of memory on" in report()
    found = deviations(RUN, Path("unbroken"), initial_weights())
    assert found["steps"] == 0 and all(value < 1e-3 for value in found.values()), found
    assert rows(RUN)[-1]["val/bbox_ar100"] == pytest.approx(rows(Path("unbroken"))[-1]["val/bbox_ar100"], abs=0.01)


def report():
    return (RUN / "report.html").read_text()


def test_under_a_real_cap_the_passes_shrink_and_the_larger_size_is_tried_again(tiny):
    cap = fault("MemoryCap", megabytes=2000, images=2.9)
    run(*tiny, *cap, "epochs=7", "val.every_epochs=7", "run_dir=run")
    assert [(row["step"], row["pass_size"]) for row in shrinks()] == [(1, 2), (22, 2)]
    assert checkpoint(RUN)["global_step"] == 28


def test_one_image_that_does_not_fit_is_named(tiny):
    output = run(*tiny, *fault("MemoryCap", megabytes=2000, images=0.9), "trainer.devices=2", expect=1).output
    assert "on the train images train/train_" in output and "One image at a time is already too much" in output
