import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from detfit import cli
from detfit.commands import doctor, request_for
from detfit.distributed import collectives
from detfit.doctor import checks, probes, trials
from detfit.errors import DetfitError, UserError
from detfit.training.optim import gradients
from harness import run, srun

MEASURED = ["versions", "devices", "shared_memory", "cores", "peak_memory"]
JUDGED = ["all_reduce", "same_result", "resume", "exact", "validation", "bf16", "host_reads", "speed", "stuck_rank"]


def statuses(report):
    return {name: row["status"] for name, row in json.loads(Path(report).read_text())["checks"].items()}


def in_this_process(*overrides, only=()):
    doctor.run(request_for("doctor", ["trainer.accelerator=cpu", "run_dir=out", *overrides]), only)


def test_every_check_passes_on_two_cpu_ranks(tmp_path):
    output = run("doctor", "trainer.devices=2", "run_dir=out", "output=report.json").output
    expected = dict.fromkeys(MEASURED, "measured") | dict.fromkeys(JUDGED, "passed")
    assert statuses("report.json") == expected
    assert dict(line.split()[:2] for line in output.partition("\n\n")[0].splitlines()) == expected
    assert not (tmp_path / "out/trials").exists()


@pytest.mark.cuda
@pytest.mark.timeout(900)
def test_every_check_passes_on_the_gpus():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    run("doctor", "trainer.accelerator=cuda", "run_dir=out", env={"CUDA_VISIBLE_DEVICES": visible}, seconds=850)
    assert statuses("out/doctor.json")["same_result"] == "passed"


def with_ddps_division_left_in(arguments):
    gradients.collectives = SimpleNamespace(**vars(collectives) | {"ranks": lambda: 1})
    cli.main(arguments)


def test_on_two_nodes_a_missing_mechanism_fails_its_row_alone_and_rank_0_reports():
    task = ("doctor", "--only", "versions,same_result", "run_dir=out")
    first, second = srun(task, task, main="tests.doctor.test_doctor:with_ddps_division_left_in")
    assert statuses("out/doctor.json") == {"versions": "passed", "same_result": "failed"}
    assert (first.code, second.code, second.output) == (1, 1, "")
    assert "same_result: Keep each run on one rank count" in first.output


def test_a_check_that_crashes_dies_or_hangs_hides_no_other(monkeypatch, capsys):
    def trial(name, work):
        return lambda trials: trials.run(name, trials.one, work)

    monkeypatch.setattr(trials, "_SECONDS_OF_WORK", 0)
    broken = {
        "crashes": lambda _: 1 / 0,
        "raises": trial("raises", lambda _: [][0]),
        "dies": trial("dies", lambda _: os.kill(os.getpid(), signal.SIGKILL)),
        "hangs": trial("hangs", lambda _: time.sleep(600)),
    }
    monkeypatch.setattr("detfit.jobs.doctor.CHECKS", broken | {"last": lambda _: checks.Finding("passed", "")})
    with pytest.raises(DetfitError, match="4 of 5 checks failed"):
        in_this_process("guards.hang_seconds=1")
    assert statuses("out/doctor.json") == dict.fromkeys(broken, "failed") | {"last": "passed"}
    output = capsys.readouterr().out
    assert all(cause in output for cause in ("ZeroDivisionError", "IndexError", "code -9", "ran out of time"))


def test_ranks_that_cannot_connect_fail_one_row_and_skip_those_that_need_them(monkeypatch, capsys):
    monkeypatch.setattr(probes, "time_all_reduce", lambda *_: 1 / 0)
    with pytest.raises(DetfitError):
        in_this_process(only=["all_reduce", "stuck_rank"])
    assert statuses("out/doctor.json") == {"all_reduce": "failed", "stuck_rank": "skipped"}
    assert "NCCL_DEBUG=INFO" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("check", "facts", "status"),
    [
        (checks.shared_memory, {"shared_memory_bytes": 64 * 2**20}, "failed"),
        (checks.shared_memory, {"shared_memory_bytes": 2**33}, "passed"),
        (checks.cores, {"cores": 1}, "failed"),
        (checks.cores, {"cores": 8}, "passed"),
    ],
)
def test_a_gpu_host_needs_room_for_loader_workers(check, facts, status):
    on_a_gpu = SimpleNamespace(given=SimpleNamespace(gpus=(0,), local_ranks=1), run=lambda *_: [facts])
    assert check(on_a_gpu).status == status


def test_a_wrong_command_is_refused_before_any_check(tmp_path):
    with pytest.raises(UserError, match="Remove batch_size"):
        in_this_process("batch_size=2")
    with pytest.raises(UserError, match="no check called 'sped'"):
        in_this_process(only=["sped"])
    (tmp_path / "mine.json").write_text("mine")
    with pytest.raises(UserError, match=r"already holds .*mine\.json"):
        in_this_process("output=mine.json")
