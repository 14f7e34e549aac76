"""torchrun and SLURM run the same code as trainer.devices."""

import re
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import detfit
import harness
from detfit.distributed.topology import find_topology
from detfit.errors import UserError
from harness import differences, fault, free_port, torchrun
from tests.helpers import edit_json, tiny_config

DETFIT = Path(detfit.__file__).with_name("__main__.py")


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
    trouble = fault("Trouble", what="die", where="step", nth=18)  # in the third epoch, and never in the shorter rest
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    with torchrun(*options, script=DETFIT, arguments=[*exact, *trouble, "resume=auto", "run_dir=run"]) as agent:
        outcome = agent.wait()
    assert outcome.code == 0 and "Resuming" in outcome.output, outcome.output
    assert differences(tmp_path / "run", unbroken) == []


def test_slurm_tasks_are_signalled_requeued_and_evaluate(exact, unbroken, tmp_path):
    task = (*exact, "resume=auto", "run_dir=run")
    codes, output = srun(*[(*task, *fault("Trouble", what="terminate", where="step", nth=3))] * 2)
    assert codes == [143, 143] and output.count("Stopped by a signal") == 1
    assert srun(*[(*task, "+callbacks.Trouble=null")] * 3)[0] == [0, 0, 0]
    assert differences(tmp_path / "run", unbroken) == []
    assert srun(*[("eval", "checkpoint=run/checkpoints/last.ckpt", "run_dir=scores")] * 2)[0] == [0, 0]
    assert (tmp_path / "scores/metrics.json").exists()


def test_ranks_that_disagree_on_the_config_are_caught(tiny):
    codes, output = srun((*tiny, "seed=1"), (*tiny, "seed=2"))
    assert codes == [2, 2]
    assert "disagree on the config: seed (1 and 2)" in output


def test_ranks_that_see_different_data_or_folders_are_caught(tiny, shapes, tmp_path):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        shutil.copytree(shapes, node / "data")
    edit_json(nodes[1] / "data/annotations/instances_train.json", lambda content: content["annotations"].pop())
    local = "/proc/self/cwd"  # one path that leads to a different place on each "node"
    codes, output = srun(*[(*tiny, f"data.root={local}/data", f"run_dir={tmp_path}/run")] * 2, cwds=nodes)
    assert codes == [2, 2] and "disagree on the dataset: train.instances" in output
    codes, output = srun(*[(*tiny, f"run_dir={local}/run")] * 2, cwds=nodes)
    assert codes == [2, 2] and "Rank 1 cannot see what rank 0 wrote" in output


@pytest.mark.parametrize(("what", "rank"), [("hang", 1), ("freeze", 1), ("freeze", 0)])
def test_a_stuck_task_is_named_without_a_launcher_of_ours(tiny, what, rank):
    codes, output = srun(
        *[(*tiny, *fault("Trouble", what=what, where="step", rank=rank, nth=2), "guards.hang_seconds=4")] * 2
    )
    assert all(codes)
    assert re.findall(r"Rank (\d) is (?:stuck|silent)", output) == [str(rank)]


def test_one_tasks_exception_is_shown_once(tiny):
    codes, output = srun(*[(*tiny, *fault("Trouble", what="raise", where="step"))] * 3)
    assert codes == [1, 1, 1]
    assert output.count("Traceback") == output.count("Rank 1 failed") == 1


def test_a_task_that_never_starts_is_named(tiny):
    codes, output = srun((*tiny, "guards.hang_seconds=1"), count=2)
    assert codes == [1] and "Rank 1 did not arrive" in output and "srun" in output


TORCHRUN = {
    "RANK": "1",
    "LOCAL_RANK": "1",
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "1",
}


@pytest.mark.parametrize(
    ("env", "gpus", "setting", "expected"),
    [
        ({}, 0, "trainer.devices=auto", (1, ())),
        ({}, 4, "trainer.devices=auto", (4, (0, 1, 2, 3))),
        ({}, 4, "trainer.devices=[1,3]", (2, (1, 3))),
        ({}, 4, "trainer.accelerator=cpu", (1, ())),
        ({}, 1, "trainer.devices=2", "need a GPU each"),
        ({}, 0, "trainer.accelerator=gpu", "no GPU is visible"),
        ({}, 0, "trainer.num_nodes=2", "needs a launcher"),
        (TORCHRUN, 8, "trainer.devices=auto", (2, (0, 1))),
        (TORCHRUN, 0, "trainer.devices=1", "torchrun started 2 processes"),
        (TORCHRUN, 0, "trainer.num_nodes=2", "torchrun started 2 processes"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, 0, "seed=0", "incomplete"),
        ({"SLURM_NTASKS": "1", "SLURM_PROCID": "0"}, 2, "trainer.devices=2", (2, (0, 1))),
    ],
)
def test_the_config_and_the_launcher_are_reconciled_or_refused(monkeypatch, env, gpus, setting, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            find_topology(tiny_config(setting).trainer)
    else:
        topology = find_topology(tiny_config(setting).trainer)
        assert (topology.ranks, topology.gpus) == expected
