"""Growth is noticed and located, and the run is saved before it dies. tools/memory_soak.py is the long form."""

import re

import pytest

from harness import checkpoint, fault, rows, run


@pytest.fixture
def long_run(tiny, monkeypatch):
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # as users have it
        monkeypatch.delenv(name)
    return (
        *tiny,
        "batch_size=2",
        "epochs=8",
        "val.every_epochs=4",
        "trainer.devices=2",
        "data.workers=1",
        "run_dir=run",
    )


def test_leaks_are_reported_in_the_right_places(long_run):
    in_loader = "+callbacks.second={_target_:faults.Leak,where:loader,rank:0,megabytes:8}"
    output = run(*long_run, *fault("Leak", where="step", rank=1, megabytes=8), in_loader).output
    named = re.findall(r"growing steadily in (.*), by \d+ MB a minute. At that rate it runs out in \d+", output)
    assert sorted(named) == ["loader worker 0 of rank 0", "rank 1"]


def test_a_healthy_run_logs_its_memory_and_stays_quiet(long_run, tmp_path):
    output = run(*long_run, *fault("MeasureMemory"), "guards.memory_every_seconds=0").output
    assert "Memory" not in output
    readings = [row for row in rows(tmp_path / "run", "system.jsonl") if row["event"] == "memory"]
    assert len(readings) == 56
    assert min(readings[-1]["ranks_mb"], readings[-1]["workers_mb"]) > 0
    assert readings[-1]["host_mb"] == pytest.approx(float(re.search(r"the job has (\d+) MB", output)[1]), rel=0.15)


def test_the_workers_of_a_validation_end_with_it(tiny):
    output = run(*tiny, *fault("CountWorkers"), "data.workers=1").output
    assert re.findall(r"(\d+) workers alive", output) == ["1"] * 8


def test_near_the_limit_the_run_is_saved_and_stopped(long_run, tmp_path):
    leak = fault("Leak", where="step", rank=1, megabytes=100)
    output = run(*long_run, *leak, "guards.memory_limit_mb=2500", "guards.memory_every_seconds=0", expect=1).output
    assert "Memory is nearly full" in output
    assert f"Saved at step {checkpoint(tmp_path / 'run')['global_step']}." in output
    assert 1 < checkpoint(tmp_path / "run")["global_step"] < 25


def test_out_of_memory_names_the_step_the_images_and_the_remedy(tiny, tmp_path):
    trouble = fault("Trouble", what="exhaust_memory", where="step", rank=0, nth=3)
    output = run(*tiny, *trouble, "micro_batch_size=4", "run_dir=run", expect=1).output
    assert re.search(r"out of memory at step 3, on the train images (train/train_\d+\.png(, |\.)){4}", output)
    assert all(said in output for said in ("micro_batch_size=2", "Saved at step 2", f"resume={tmp_path / 'run'}"))
    assert "Traceback" not in output
