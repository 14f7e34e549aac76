"""torchrun, SLURM and Kubeflow run the same code as trainer.devices."""

import os
import re
import shutil
import signal
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest

import detfit
import harness
from harness import differences, fault, free_port, rows, torchrun
from tests.helpers import edit_json

DETFIT = Path(detfit.__file__).with_name("__main__.py")
PROJECT = Path(__file__).parents[2]
IN_SALLOC = {"SLURM_JOB_NAME": "interactive"}


def srun(*tasks, **options):
    """The exit codes and all output."""
    outcomes = harness.srun(*tasks, **options)
    return [outcome.code for outcome in outcomes], "".join(outcome.output for outcome in outcomes)


def test_two_torchrun_nodes_give_the_result_of_one(exact, unbroken, tmp_path):
    meeting = ["--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"]
    with ExitStack() as running:
        agents = [torchrun(*meeting, f"--node-rank={node}", script=DETFIT, arguments=exact) for node in (0, 1)]
        outcomes = [agent.wait() for agent in list(map(running.enter_context, agents))]
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert differences(run_dir, unbroken) == []


def test_a_torchrun_restart_goes_on_from_the_checkpoint(exact, unbroken, tmp_path):
    trouble = fault("Trouble", what="die", where="step", nth=5)  # in the second epoch, and never in the shorter rest
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    with torchrun(*options, script=DETFIT, arguments=[*exact, *trouble, "resume=auto", "run_dir=run"]) as agent:
        outcome = agent.wait()
    assert outcome.code == 0 and "Resuming" in outcome.output, outcome.output
    assert differences(tmp_path / "run", unbroken) == []


def test_slurm_tasks_are_signalled_requeued_and_evaluate(exact, unbroken, tmp_path):
    task = (*exact, "resume=auto", "run_dir=run")
    codes, output = srun(*[(*task, *fault("Trouble", what="terminate", where="step", nth=3))] * 2, env=IN_SALLOC)
    assert codes == [143, 143] and output.count("Stopped by a signal") == 1
    assert srun(*[(*task, "+callbacks.Trouble=null")] * 3)[0] == [0, 0, 0]
    assert differences(tmp_path / "run", unbroken) == []
    assert srun(*[("eval", "checkpoint=run/checkpoints/last.ckpt", "run_dir=scores")] * 2)[0] == [0, 0]
    assert (tmp_path / "scores/metrics.json").exists()


def test_ranks_that_disagree_on_the_config_are_caught(tiny):
    codes, output = srun((*tiny, "seed=1"), (*tiny, "seed=2"))
    assert codes == [2, 2]
    assert "disagree on the config: seed (1 and 2)" in output


def test_ranks_that_see_different_data_are_caught(tiny, shapes, tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        shutil.copytree(shapes, node / "data")
    edit_json(nodes[1] / "data/annotations/instances_train.json", lambda content: content["annotations"].pop())
    local = "/proc/self/cwd"  # one path that leads to a different place on each "node"
    codes, output = srun(*[(*tiny, f"data.root={local}/data", f"run_dir={tmp_path}/run")] * 2, cwds=nodes)
    assert codes == [2, 2] and "disagree on the dataset: train.instances" in output


@pytest.mark.parametrize(
    ("what", "rank"), [("hang", 1), pytest.param("freeze", 1, marks=pytest.mark.variant), ("freeze", 0)]
)
def test_a_stuck_task_is_named_without_a_launcher_of_ours(tiny, what, rank):
    codes, output = srun(
        *[(*tiny, *fault("Trouble", what=what, where="step", rank=rank, nth=2), "guards.hang_seconds=4")] * 2
    )
    assert all(codes)
    assert re.findall(r"Rank (\d) is (?:stuck|silent)", output) == [str(rank)]


@pytest.mark.parametrize("late", [[0], [1, 2]], ids=["rank 0 is last", "rank 0 has left with the store"])
def test_one_tasks_exception_is_shown_once(tiny, late):
    task = (*tiny, *fault("Trouble", what="raise", where="step"), *fault("LateToFail", ranks=late))
    codes, output = srun(task, task, task)
    assert codes == [1, 1, 1]
    assert output.count("Traceback") == output.count("Rank 1 failed") == 1


def test_a_task_that_never_starts_is_named(tiny):
    codes, output = srun((*tiny, "guards.hang_seconds=1"), count=2)
    assert codes == [1] and "Rank 1 did not arrive" in output and "srun" in output


def test_ranks_that_wait_as_on_nccl_end_within_seconds_of_a_kill(tiny):
    trouble = fault("Trouble", what="die", where="step", nth=3)
    waiting, _ = harness.srun(*[(*tiny, *trouble, *fault("DeafToPeers"))] * 2)
    assert waiting.code == 1 and waiting.seconds < 30
    assert "Rank 1 was killed or crashed" in waiting.output


def test_pods_spawn_a_rank_for_each_of_their_devices(exact, unbroken, tmp_path):
    """Ranks are spawned on a GPU. `pytest --spawn` sends every test that way."""
    trouble = fault("Trouble", what="terminate", where="validation", rank=3)
    task = (*exact, *fault("ShowSetting"), *trouble, "trainer.devices=2", "run_dir=run")
    stopped = harness.pods(task, task, spawn=True)
    assert [outcome.code for outcome in stopped] == [143, 143] and "4 CPU ranks" in stopped[0].output
    assert "rank 3 of 4 on cpu: spawn, gloo, inference mode" in stopped[1].output
    harness.run("train", "resume=run", "+callbacks.Trouble=null", "+callbacks.ShowSetting=null")
    assert differences(tmp_path / "run", unbroken) == []


def test_a_pod_shows_the_failure_of_a_rank_that_it_started(tiny):
    task = (*tiny, "trainer.devices=2", *fault("Trouble", what="raise", where="set-up", rank=3))
    first, second = harness.pods(task, task)
    assert (first.code, second.code) == (1, 1) and "a planted error" in second.output
    assert "a planted error" not in first.output


def test_sigusr1_to_torchrun_saves_with_the_option_in_the_docs(tiny, tmp_path):
    (option,) = set(re.findall(r"--signals-to-handle=[A-Z1,]+", (PROJECT / "docs/multi-gpu.md").read_text()))
    options = [option, "--nproc-per-node=2", f"--master-port={free_port()}"]
    with torchrun(*options, script=DETFIT, arguments=[*tiny, "epochs=500", "run_dir=run"]) as agent:
        agent.wait_until(lambda: rows(tmp_path / "run"))
        os.kill(agent.pid, signal.SIGUSR1)
        outcome = agent.wait(30)
    assert outcome.code == 1 and f"Saved at step {rows(tmp_path / 'run')[-1]['step']}." in outcome.output


@pytest.mark.parametrize(
    ("file", "pattern"), [("Dockerfile", r'pip install .*"\.\[(.*)\]"'), ("Makefile", "EXTRAS := (.*)")]
)
def test_the_docker_image_and_the_newest_python_get_every_extra(file, pattern):
    extras = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    installed = re.search(pattern, (PROJECT / file).read_text())
    assert installed and set(installed[1].split(",")) == set(extras) - {"dev"}
