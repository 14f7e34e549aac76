"""A broken job goes on by itself."""

from contextlib import ExitStack
from pathlib import Path

import pytest

import detfit
from chaos import unattended
from harness import differences, fault, free_port, rows, run, srun, torchrun

RUN = Path("run")


def events(name, folder=RUN):
    return [row for row in rows(folder, "system.jsonl") if row["event"] == name]


def test_a_device_that_fails_twice_is_left_out_and_the_run_ends_as_if_unbroken(exact, unbroken):
    mishaps = fault("Mishaps", what="die", where="step", steps=[3, 6], folder=".", rank=1)
    output = run(*exact, *mishaps, "guards.restarts=3", "trainer.devices=3", "run_dir=run").output
    assert [(row["step"], row["ranks"]) for row in events("start")] == [(0, 3), (0, 3), (4, 2)]
    assert "Restart 2 of 3 (guards.restarts): rank 1 was killed by SIGKILL; device 1 has failed twice" in output
    assert (RUN / "report.html").read_text().count("restarted, because rank 1 was killed") == 2
    assert differences(RUN, unbroken) == []


@pytest.mark.parametrize(
    ("what", "reason"), [("lose_worker", "rank 1 lost a loader worker"), ("freeze", "rank 1 hung")]
)
def test_a_lost_worker_or_a_hang_is_mended(exact, unbroken, what, reason):
    mishap = fault("Mishaps", what=what, where="step", steps=[6], folder=".")
    run(
        *exact,
        *mishap,
        "guards.restarts=1",
        "guards.hang_seconds=4",
        "trainer.devices=2",
        "data.workers=1",
        "run_dir=run",
    )
    assert [row["reason"] for row in events("restart")] == [reason] and differences(RUN, unbroken) == []
    assert (events("start")[1]["step"] > 4) == (what == "lose_worker")  # the ranks were sound, and saved


@pytest.mark.parametrize(
    ("settings", "starts", "code", "says"),
    [
        (fault("Trouble", what="die", where="step", nth=2), 2, 1, "error: Rank 1 was killed by SIGKILL"),
        (["guards.memory_limit_mb=1", "guards.memory_every_seconds=0"], 3, 1, "Saved at step 3"),
        (fault("Trouble", what="lose_nccl", where="step"), 2, 1, "restarts): the ranks lost their connection."),
        (fault("Trouble", what="raise", where="step"), 1, 1, "a planted error"),
        (fault("Trouble", what="terminate", where="step"), 1, 143, "Stopped by a signal"),
        ([*fault("Poison", steps=[1]), "guards.max_nonfinite_steps=1"], 1, 1, "not finite"),
    ],
    ids=["the same again", "the limit", "NCCL again", "a mistake", "a signal", "diverged"],
)
def test_what_is_not_tried_again(tiny, settings, starts, code, says):
    output = run(*tiny, *settings, "guards.restarts=2", "trainer.devices=2", "run_dir=run", expect=code).output
    assert len(events("start")) == starts and says in output


def test_nodes_need_no_common_disk_and_any_of_them_may_have_the_newest_checkpoint(exact, unbroken, tmp_path):
    nodes, task = [tmp_path / "a", tmp_path / "b"], (*exact, "resume=auto", "run_dir=run")
    for node in nodes:
        node.mkdir()
    assert [outcome.code for outcome in srun(*[(*task, "stop_at_step=5")] * 2, cwds=nodes)] == [0, 0]
    assert list(nodes[1].iterdir()) == []
    first, second = srun(task, task, cwds=nodes[::-1])
    assert (first.code, second.code) == (0, 0) and "at step 5" in first.output
    assert differences(nodes[1] / "run", unbroken) == []


@pytest.mark.variant
def test_an_elastic_job_shrinks_and_grows(exact, tmp_path, monkeypatch):
    recipe = (*exact, "epochs=60", "val.every_epochs=20", "save.every_steps=5", "resume=auto", "run_dir=run")
    run(*recipe)
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # docs/recovery.md says why
    meeting = ["--nnodes=1:4", "--nproc-per-node=1", "--max-restarts=9", "--rdzv-backend=c10d", "--rdzv-id=job"]
    meeting += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", "--monitor-interval=0.1"]

    def agent(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        timing = f"--rdzv-conf=is_host={name == 'a'},last_call_timeout=2,keep_alive_interval=1"
        script = Path(detfit.__file__).with_name("__main__.py")
        return running.enter_context(torchrun(*meeting, timing, script=script, arguments=recipe))

    def saved_on(ranks):
        """Whether the latest start has that many ranks, and has saved since."""
        records = max((rows(tmp_path / name / "run", "system.jsonl") for name in "ab"), key=len)
        starts = [number for number, row in enumerate(records) if row["event"] == "start"]
        return starts and records[starts[-1]]["ranks"] == ranks and "time" in str(records[starts[-1] :])

    with ExitStack() as running:
        staying, leaving = agent("a"), agent("b")
        staying.wait_until(lambda: saved_on(2))
        leaving.kill_all()
        staying.wait_until(lambda: saved_on(1))
        returning = agent("b")
        outcomes = [each.wait() for each in (staying, returning)]
    assert [outcome.code for outcome in outcomes] == [0, 0], "\n\n".join(outcome.output for outcome in outcomes)
    assert "gloo" not in outcomes[0].output
    last = max((tmp_path / name / "run" for name in "ab"), key=lambda folder: len(rows(folder)))
    assert events("start", last)[-1]["ranks"] == 2 and events("start", last)[-1]["step"] > 0
    assert differences(last, tmp_path / "run") == []


@pytest.mark.variant
def test_unattended_chaos_in_short_form(tmp_path):
    assert unattended(tmp_path, faults=4, seed=0).total() == 4
