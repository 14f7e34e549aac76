"""What each launcher's variables mean, and what of the machine a rank then has."""

import os
import re
from pathlib import Path

import pytest
import torch

from detfit.distributed import cgroups, collectives, workers
from detfit.distributed.launch import threads_for_each
from detfit.distributed.machine import usable_cores
from detfit.distributed.rank import RankContext, connected
from detfit.distributed.topology import Topology, find_topology
from detfit.errors import UserError
from tests.helpers import tiny_config, write_text

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
TORCHRUN = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"} | MASTER
POD = {"RANK": "1", "WORLD_SIZE": "2"} | MASTER
SBATCH = {"SLURM_NTASKS": "8", "SLURM_NNODES": "2", "SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_NODEID": "1"}
SRUN = SBATCH | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_ID": "0"}
SALLOC = {"SLURM_JOB_NAME": "interactive"}
SALLOC_SHELL = SRUN | SALLOC | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_ID": "4294967290"}


@pytest.fixture
def topology_in(monkeypatch):
    def find(env, gpus, setting="trainer.devices=auto"):
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return find_topology(tiny_config(setting).trainer)

    monkeypatch.setattr("os.isatty", lambda _: False)
    return find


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
        ({"RANK": "0", "WORLD_SIZE": "2"}, 0, "trainer.devices=auto", "incomplete"),
        ({"SLURM_NTASKS": "1", "SLURM_PROCID": "0"}, 2, "trainer.devices=2", (2, (0, 1))),
        (POD, 8, "trainer.devices=[1,3]", (4, (1, 3))),
        (POD | {"WORLD_SIZE": "3"}, 8, "trainer.num_nodes=2", "on each of 3 nodes"),
    ],
)
def test_the_config_and_the_launcher_are_reconciled_or_refused(topology_in, env, gpus, setting, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            topology_in(env, gpus, setting)
    else:
        topology = topology_in(env, gpus, setting)
        assert (topology.ranks, topology.gpus) == expected


@pytest.mark.parametrize(
    ("env", "gpus", "ranks", "place"),
    [
        pytest.param(SRUN, 4, 8, (5, 1), id="srun"),
        pytest.param(SRUN, 1, 8, (5, 0), id="srun shows a task its own GPU"),
        pytest.param(SRUN | SALLOC, 4, 8, (5, 1), id="srun in salloc"),
        pytest.param(SRUN | {"SLURM_JOB_NAME": "bash"}, 4, 8, (5, 1), id="srun in salloc bash"),
        pytest.param(SBATCH | SALLOC, 4, 4, None, id="salloc's shell"),
        pytest.param(SALLOC_SHELL | {"SLURM_JOB_NAME": "mine"}, 4, 4, None, id="salloc's shell on a node"),
        pytest.param(SRUN | POD | {"RANK": "5", "WORLD_SIZE": "8"}, 4, 8, (5, 1), id="srun and a script's RANK"),
        pytest.param(SRUN | TORCHRUN, 2, 2, (1, 1), id="torchrun under srun"),
        pytest.param(POD | {"RANK": "3", "WORLD_SIZE": "4"}, 1, 4, (3, 0), id="four pods of one GPU"),
        pytest.param(POD, 8, 16, (8, 0), id="two pods of eight"),
        pytest.param(POD | {"WORLD_SIZE": "16", "PET_NNODES": "2"}, 8, 16, (8, 0), id="nprocPerNode"),
        pytest.param(POD | {"RANK": "0", "WORLD_SIZE": "1"}, 8, 8, None, id="one pod"),
        pytest.param(POD | {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16"}, 8, 16, (11, 3), id="mpirun"),
    ],
)
def test_a_launchers_processes_make_one_job_on_all_gpus(topology_in, env, gpus, ranks, place):
    """`place` is this process's rank and GPU, or None where it starts all ranks itself."""
    topology = topology_in(env, gpus)
    launcher = topology.launcher
    assert (topology.ranks, len(topology.gpus), topology.backend) == (ranks, gpus, "nccl")
    assert place == (launcher and (launcher.rank, RankContext(topology, 0, launcher.local_rank, 0).device.index))


def test_a_command_typed_into_srun_pty_bash_waits_for_no_other_task(topology_in, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda _: True)
    assert topology_in(SRUN | {"SLURM_JOB_NAME": "bash"}, 4).launcher is None


def test_two_steps_of_one_allocation_meet_at_different_ports(topology_in):
    assert len({topology_in(SRUN | {"SLURM_STEP_ID": step}, 4).launcher.port for step in "01"}) == 2


def test_gpus_that_a_launcher_leaves_idle_are_named(topology_in, messages):
    topology_in(TORCHRUN | {"RANK": "0"}, 2)
    assert messages == []
    topology_in(TORCHRUN | {"RANK": "0"}, 8)
    assert "2 processes on a node with 8 GPUs" in messages[0]


@pytest.mark.parametrize(("gpus", "backend", "bound"), [((0, 1), "nccl", True), ((0, 0), "gloo", False)])
def test_ranks_that_share_a_gpu_connect_over_gloo(monkeypatch, gpus, backend, bound):
    calls = []
    for name in ("torch.cuda.init", "torch.cuda.set_device"):
        monkeypatch.setattr(name, lambda *_: None)
    for name in ("_cpu_group", "disconnect", "count_in"):
        monkeypatch.setattr(collectives, name, lambda *_: None)
    monkeypatch.setattr("torch.distributed.init_process_group", lambda name, **more: calls.append((name, more)))
    before = dict(os.environ)
    with connected(RankContext(Topology(2, 2, 1, gpus), 0, 0, 0), torch.distributed.HashStore()):
        assert os.environ["WORLD_SIZE"] == "2"
    assert [(name, more["device_id"] is not None) for name, more in calls] == [(backend, bound)]
    assert dict(os.environ) == before


def sbatch_example():
    script = (Path(__file__).parents[2] / "examples/train.sbatch").read_text()
    options = dict(re.findall(r"#SBATCH --([\w-]+)=(\d+)\n", script))
    assert (options["nodes"], options["ntasks-per-node"]) == ("2", "4")
    return SRUN | {"SLURM_CPUS_PER_TASK": options["cpus-per-task"]}


V1_QUOTA = {"cpu/cpu.cfs_quota_us": "800000\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("env", "affinity", "files", "cores", "loaders"),
    [
        pytest.param({}, 16, {}, 4, 3, id="one machine"),
        pytest.param(sbatch_example(), 8, {}, 8, 4, id="the sbatch example"),
        pytest.param(sbatch_example(), 32, {}, 8, 4, id="the same without binding"),
        pytest.param(SRUN | {"SLURM_CPUS_ON_NODE": "16"}, 4, {}, 4, 3, id="bound, without cpus-per-task"),
        pytest.param({}, 128, {"pod/cpu.max": "1200000 100000\n", "pod/own/cpu.max": "max 100000\n"}, 3, 2, id="v2"),
        pytest.param({}, 128, V1_QUOTA, 2, 1, id="v1"),
        pytest.param({}, 16, V1_QUOTA | {"cpu/cpu.cfs_quota_us": "-1\n"}, 4, 3, id="v1 without a quota"),
        pytest.param({}, 128, {"cpu.max": "50000 100000\n"}, 1, 1, id="half a core"),
    ],
)
def test_workers_and_threads_follow_the_cores_that_a_rank_has(
    topology_in, monkeypatch, tmp_path, env, affinity, files, cores, loaders
):
    for name, text in files.items():
        write_text(tmp_path / name, text)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", write_text(tmp_path / "cgroup", "3:cpu,cpuacct:/pod/own\n0::/pod/own"))
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(affinity)))
    monkeypatch.setattr("torch.get_num_threads", lambda: affinity)
    monkeypatch.setattr("detfit.distributed.launch._threads_before_forking", None)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    topology = topology_in(env, 4)
    assert usable_cores(topology) == threads_for_each(topology) == cores
    assert workers.worker_count(None, topology) == loaders
