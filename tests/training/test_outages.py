"""Nothing that goes wrong around a run loses its work or changes its result."""

import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest

from detfit import cli
from harness import WITH_FAULTS, Command, checkpoint, differences, fault, rows, run

RUN = Path("run")
CALM = ("train", "resume=run", "+callbacks.Mishaps=null")


def mishap(what, step, where="step", rank=0):
    return (*fault("Mishaps", what=what, where=where, steps=[step], folder=".", rank=rank), "run_dir=run")


@pytest.fixture
def own_data(shapes):
    shutil.copytree(shapes, "data")
    return "data.root=data"


def test_a_dataset_that_is_away_briefly_is_waited_for(exact, unbroken, own_data):
    settings = "trainer.devices=2", "data.workers=1", "guards.hang_seconds=5"
    output = run(*exact, own_data, *mishap("lose_data_briefly", 2), *settings).output
    assert "No such file or directory. Waiting up to 300 s" in output and "Skipping" not in output
    assert differences(RUN, unbroken) == []


@pytest.mark.parametrize(("step", "split"), [(2, "train"), (4, "val")])
def test_a_dataset_that_stays_away_stops_the_run_at_its_last_whole_step(exact, unbroken, own_data, step, split):
    settings = "trainer.devices=2", "guards.outage_seconds=0.3"
    output = run(*exact, own_data, *mishap("lose_data", step, "backward"), *settings, expect=1).output
    assert f"error: Cannot read {split}/{split}_" in output and "Traceback" not in output
    assert checkpoint(RUN)["global_step"] in (step - 1, step) and not checkpoint(RUN)["detfit"]["state"]["unreadable"]
    Path("away").rename("data")
    run(*CALM)
    assert differences(RUN, unbroken) == []


def test_damaged_validation_images_cost_no_step_and_name_their_own_key(tiny, own_data):
    for file in Path("data/val").iterdir():
        file.write_bytes(file.read_bytes()[:200])
    assert "point data.val.images at" in run(*tiny, own_data, "run_dir=run", expect=2).output
    assert checkpoint(RUN)["global_step"] == 4


def under_nohup(arguments):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    cli.main(arguments)


def test_a_hang_up_saves_unless_nohup_ignores_it(tiny):
    command = (*tiny, *fault("Trouble", what="hang_up", where="step", nth=2), "trainer.devices=2", "data.workers=1")
    assert "Stopped by a signal. Saved at step 2" in run(*command, "run_dir=run", expect=143).output
    assert "Done." in run(*command, "run_dir=other", main=f"{__name__}:under_nohup").output


def with_nobody_reading(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    for descriptor in (1, 2):
        os.dup2(writing, descriptor)
    sys.stdout = os.fdopen(writing, "w")  # the old one takes itself for a file
    cli.main(arguments)


def test_training_goes_on_when_nobody_reads_its_output(tiny):
    run(*tiny, *fault("CountWorkers"), "trainer.devices=2", "run_dir=run", main=f"{__name__}:with_nobody_reading")
    assert checkpoint(RUN)["global_step"] == 8


def logged_steps():
    return sorted({int(line) for line in Path("logged").read_text().split()})


def test_a_logger_that_fails_gets_its_rows_later(tiny):
    Path("down").touch()
    logger = *WITH_FAULTS, "~logger.kind", "+logger._target_=faults.FlakyLogger"
    with Command(*tiny, *logger, "epochs=500", "val.every_epochs=500", "run_dir=run") as job:
        job.wait_until(lambda: len(rows(RUN)) >= 20)
        Path("down").unlink()
        job.wait_until(lambda: "works again" in job.output)
        job.signal_group(signal.SIGTERM)
        output = job.wait().output
    assert output.count("The logger fails: the server is down") == 1
    assert logged_steps() == list(range(1, checkpoint(RUN)["global_step"] + 1))


def test_a_logger_that_hangs_holds_up_no_stop_and_gets_its_rows_after_the_resume(tiny):
    Path("down").touch()
    logger = "~logger.kind", "+logger._target_=faults.FlakyLogger", "+logger.hangs=true"
    output = run(*tiny, *logger, *mishap("terminate", 6), expect=143, seconds=40).output
    assert "The logger lacks the last rows" in output and checkpoint(RUN)["global_step"] == 6
    Path("down").unlink()
    run(*CALM, "trust_code=true")
    assert logged_steps() == list(range(1, 9))


def test_a_full_disk_is_waited_for(exact, unbroken):
    output = run(*exact, *mishap("fill_disk_briefly", 7), "trainer.devices=2").output
    assert "Traceback" not in output and differences(RUN, unbroken) == []


def test_a_deleted_run_folder_is_waited_for_and_then_made_anew(exact, unbroken):
    output = run(*exact, *mishap("delete_run", 6), "guards.outage_seconds=0.3", "logger=tensorboard").output
    assert "was deleted" in output and "Traceback" not in output
    ours, theirs = (checkpoint(folder)["state_dict"] for folder in (RUN, unbroken))
    assert all(ours[name].equal(theirs[name]) for name in theirs)


def on_a_full_disk(arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    cli.main(arguments)


def test_a_resume_on_a_full_disk_is_one_message(unbroken):
    shutil.copytree(unbroken, RUN)
    output = run("train", "resume=run", "epochs=4", main=f"{__name__}:on_a_full_disk", expect=1).output
    assert "error: Cannot write" in output and "Traceback" not in output and differences(RUN, unbroken) == []


@pytest.mark.parametrize(
    ("what", "where", "nth", "says", "saved"),
    [
        ("exhaust_memory", "loader", 10, "Memory ran out while reading train/train_", 2),
        ("exhaust_memory", "scoring", 1, "ran out of memory (phase: scoring the validation)", 4),
        ("abort", "scoring", 1, "SIGABRT (phase: scoring the validation; step 4). If that was for lack of memory", 4),
    ],
)
def test_memory_that_runs_out_elsewhere_is_one_message_and_costs_no_step(tiny, what, where, nth, says, saved):
    trouble = fault("Trouble", what=what, where=where, rank=0, nth=nth)
    output = run(*tiny, *trouble, "data.workers=1", "run_dir=run", expect=1).output
    assert says in output and "Traceback" not in output and checkpoint(RUN)["global_step"] == saved


@pytest.mark.parametrize("where", ["step", "backward"])
def test_an_exception_in_a_step_saves_the_step_before(tiny, where):
    output = run(*tiny, *mishap("raise", 3, where, rank=1), "trainer.devices=2", expect=1).output
    assert output.count("a planted error\n") == 1 and "Saved at step 2" in output
    assert [row["step"] for row in rows(RUN)] == [1, 2]


def test_a_run_whose_logger_lacks_rows_does_not_succeed_and_a_resume_sends_them(tiny):
    Path("down").touch()
    logger = *WITH_FAULTS, "~logger.kind", "+logger._target_=faults.FlakyLogger"
    output = run(*tiny, *logger, "guards.outage_seconds=0.3", "run_dir=run", expect=1).output
    assert "The logger lacks the last rows: the server is down" in output and "Done" not in output
    Path("down").unlink()
    assert "already finished" in run("train", "resume=run", "trust_code=true").output
    assert logged_steps() == list(range(1, 9))
