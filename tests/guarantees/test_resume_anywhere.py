"""A run goes on at the next unseen sample, on any rank count, as if it had never stopped."""

import signal

import pytest

from chaos import chaos
from harness import Command, checkpoint, differences, distance, fault, rows, run
from tests.helpers import initial_weights


def test_exact_run_through_1_3_and_2_ranks_has_the_same_bits(exact, tmp_path):
    recipe, unbroken = (*exact, "epochs=3", "micro_batch_size=1"), tmp_path / "unbroken"
    run(*recipe, "run_dir=unbroken")
    run(*recipe, "run_dir=run", "stop_at_step=3")
    run("train", "resume=run", "trainer.devices=3", "stop_at_step=8")  # across one validation, and up to the next
    assert checkpoint(tmp_path / "run")["global_step"] == 8
    run("train", "resume=run/checkpoints/last.ckpt", "trainer.devices=2", "data.workers=1")
    assert checkpoint(unbroken)["ema"]
    assert differences(tmp_path / "run", unbroken) == []
    assert [row["step"] for row in rows(tmp_path / "run") if "val/segm_ap" in row] == [4, 8, 12]


@pytest.mark.parametrize("precision", [pytest.param("32-true", marks=pytest.mark.variant), "bf16-mixed", "16-mixed"])
def test_a_resume_on_the_same_ranks_changes_nothing(tiny, tmp_path, precision):
    recipe = (*tiny, f"trainer.precision={precision}", "batch_size=7", "image_size=32", "val.every_epochs=2")
    run(*recipe, "run_dir=unbroken")
    run(*recipe, "run_dir=run", "stop_at_step=3")
    run("train", "resume=run")
    assert differences(tmp_path / "run", tmp_path / "unbroken") == []


def test_a_resume_on_more_ranks_agrees_to_rounding_and_reads_no_skipped_image(tiny, tmp_path):
    run(*tiny, "run_dir=unbroken", "stop_at_step=3", *fault("Witness", folder="all"))
    run(*tiny, "run_dir=run", "stop_at_step=2")
    run(
        "train",
        "resume=run",
        "trainer.devices=3",
        "micro_batch_size=1",
        "stop_at_step=3",
        *fault("Witness", folder="rest"),
    )
    opened, of_the_whole_run = (rows(tmp_path / name, "opened.jsonl") for name in ("rest", "all"))
    assert len(opened) == 4 and sorted(opened) == sorted(of_the_whole_run[8:])
    weights, expected = (checkpoint(tmp_path / name)["state_dict"] for name in ("run", "unbroken"))
    assert distance(weights, expected) < 1e-3 * distance(initial_weights(), expected)
    assert (
        "micro_batch_size: auto -> 1"
        in [row for row in rows(tmp_path / "run", "system.jsonl") if row["event"] == "start"][1]["changes"]
    )


def test_a_signal_abandons_the_validation_and_the_resume_redoes_it(exact, unbroken, tmp_path):
    trouble = fault("Trouble", what="terminate", where="validation")
    run(*exact, *trouble, "trainer.devices=2", "run_dir=run", expect=143)
    assert checkpoint(tmp_path / "run")["global_step"] == 4
    assert not any("val/segm_ap" in row for row in rows(tmp_path / "run"))
    run("train", "resume=run", "+callbacks.Trouble=null")
    assert differences(tmp_path / "run", unbroken) == []


def test_a_signal_does_not_wait_for_a_long_scoring(tiny, tmp_path):
    with Command(
        *tiny, *fault("SlowScoring", seconds=120), "save.every_steps=4", "trainer.devices=2", "run_dir=run"
    ) as job:
        job.wait_until((tmp_path / "run/checkpoints/last.ckpt").exists)
        job.wait_until(lambda: job.ranks()[0].cpu_percent(0.5) > 20 and job.ranks()[1].cpu_percent(0.5) < 10)
        job.ranks()[1].send_signal(signal.SIGTERM)
        assert job.wait(20).code == 143


def test_a_kill_after_a_validation_was_logged_does_not_double_it(exact, unbroken, tmp_path):
    trouble = fault("Trouble", what="die", where="saving", rank=0, nth=2)  # the save that follows the validation
    assert "Rank 0 was killed by SIGKILL" in run(*exact, *trouble, "save.every_steps=4", "run_dir=run", expect=1).output
    assert "val/segm_ap" in rows(tmp_path / "run")[-1]
    run("train", "resume=run", "+callbacks.Trouble=null")
    assert differences(tmp_path / "run", unbroken) == []


@pytest.mark.parametrize(
    ("number", "victim", "code"),
    [
        (signal.SIGTERM, "group", 143),
        (signal.SIGUSR1, "launcher", 143),
        (signal.SIGTERM, "rank", 143),
        (signal.SIGINT, "group", 130),
    ],
)
def test_a_signal_saves_and_exits(tiny, tmp_path, number, victim, code):
    with Command(
        *tiny, "epochs=500", "val.every_epochs=500", "trainer.devices=2", "data.workers=1", "run_dir=run"
    ) as job:
        job.wait_until(lambda: rows(tmp_path / "run"))
        if victim == "group":
            # The workers hear it first. Otherwise their rank may stop before it could miss them.
            workers = [worker for rank in job.ranks() for worker in rank.children()]
            for worker in workers:
                worker.send_signal(number)
            past_their_queue = len(rows(tmp_path / "run")) + 4
            job.wait_until(lambda: len(rows(tmp_path / "run")) > past_their_queue)
            assert len(workers) == 2 and set(workers) <= set(job.group())
            job.signal_group(number)
        else:
            (job.ranks()[1] if victim == "rank" else job.ranks()[1].parent()).send_signal(number)
        outcome = job.wait(20)
    assert outcome.code == code
    assert "Traceback" not in outcome.output and outcome.output.count("Stopped by a signal") == 1
    assert checkpoint(tmp_path / "run")["global_step"] == rows(tmp_path / "run")[-1]["step"]


def test_no_process_outlives_a_killed_launcher(tiny, tmp_path):
    with Command(*tiny, "epochs=500", "trainer.devices=2", "data.workers=1", "run_dir=run") as job:
        job.wait_until(lambda: rows(tmp_path / "run"))
        assert len(job.group()) >= 5
        job.ranks()[0].parent().kill()
        job.wait(5)
        assert job.group() == []


def test_a_spawned_rank_dies_with_its_launcher_even_during_its_imports(tiny):
    with Command(*tiny, spawn=True) as job:
        job.wait_until(lambda: any("libtorch" in part.path for rank in job.ranks() for part in own_maps(rank)))
        (rank,) = job.ranks()
        rank.suspend()  # so that it cannot get to the end of its imports
        rank.parent().kill()
        job.wait(5)


def own_maps(process):
    """Until it has started Python afresh, a spawned process has its parent's."""
    return process.memory_maps() if "spawn_main" in " ".join(process.cmdline()) else []


def test_early_stopping_counts_across_a_resume(tiny, tmp_path):
    recipe = (*tiny, "epochs=10", "val.patience=2", "optim.lr=1e-12")  # so that nothing ever improves
    run(*recipe, "run_dir=run", "stop_at_step=9")
    assert "Stopping early" in run("train", "resume=run").output
    assert checkpoint(tmp_path / "run")["global_step"] == 12
    assert checkpoint(tmp_path / "run", "best.ckpt")["global_step"] == 4
    assert "already finished" in run("train", "resume=run").output


@pytest.mark.parametrize(
    "stopper",
    [fault("StopAt", step=2), ["+callbacks.timer={_target_:lightning.pytorch.callbacks.Timer,duration:{seconds:1.5}}"]],
    ids=["own", "Timer"],
)
def test_a_callbacks_stop_is_a_pause_unless_it_is_early_stopping(tiny, tmp_path, stopper):
    command, steps = (*tiny, *stopper, "epochs=500", "val.every_epochs=500", "resume=auto", "run_dir=run"), [0]
    for _ in range(2):
        assert "Go on with" in run(*command, f"stop_at_step={steps[-1] + 5 if steps[-1] else 400}").output
        steps.append(checkpoint(tmp_path / "run")["global_step"])
        command += ("trainer.devices=2",)
    assert steps[0] < steps[1] < steps[2] and steps[1] < 400
    assert [row["step"] for row in rows(tmp_path / "run")] == list(range(1, steps[2] + 1))


def test_a_resume_corrects_a_monitor_that_was_never_logged(exact, unbroken, tmp_path):
    output = run(*exact, *fault("CountWorkers"), "val.monitor=val/segm_app", "run_dir=run", expect=2).output
    assert "val/segm_app was not logged. Add val.monitor=NAME to the resume" in output
    run("train", "resume=run", "val.monitor=val/segm_ap", "+callbacks.CountWorkers=null")
    assert differences(tmp_path / "run", unbroken) == []
    assert "cannot change the recipe" in run("train", "resume=run", "val.monitor=val/bbox_ap", expect=2).output


@pytest.mark.variant
def test_chaos_in_short_form(tmp_path):
    assert chaos(tmp_path, faults=4, seed=1, epochs=4).total() == 4


@pytest.mark.cuda
def test_a_run_moves_from_a_gpu_to_cpu_ranks(tiny, tmp_path):
    run(*tiny, "run_dir=run", "stop_at_step=3", "trainer.accelerator=cuda", env={"CUDA_VISIBLE_DEVICES": "0"})
    run("train", "resume=run", "trainer.devices=2")
    assert checkpoint(tmp_path / "run")["global_step"] == 8
