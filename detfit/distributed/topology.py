"""Where a job runs: what the config asks for, reconciled with what a launcher has already started."""

import os
from dataclasses import dataclass, replace

import torch
from lightning.fabric.plugins.environments import SLURMEnvironment

from detfit.config.schema import Trainer
from detfit.errors import UserError
from detfit.messages import logger


@dataclass(frozen=True)
class Launcher:
    """torchrun, srun or the like, which started this process as one rank."""

    name: str
    rank: int
    local_rank: int
    node: int
    host: str
    port: int
    one_per_node: bool = False  # as under Kubeflow: this process has to start the node's other ranks


@dataclass(frozen=True)
class Topology:
    ranks: int
    local_ranks: int
    nodes: int
    gpus: tuple[int, ...]  # this node's, by local rank; empty on a CPU
    launcher: Launcher | None = None

    @property
    def backend(self) -> str:
        """NCCL refuses two ranks on one GPU."""
        return "nccl" if self.gpus and len(set(self.gpus)) == len(self.gpus) else "gloo"

    @property
    def is_slurm(self) -> bool:
        return self.launcher is not None and self.launcher.name == "SLURM"


_Started = tuple[Launcher, int, int, int]  # with its counts of ranks, local ranks and nodes


def find_topology(config: Trainer) -> Topology:
    """Never lets a launcher's processes train apart from each other, or a rank wait for one that was not started."""
    # device_count asks NVML and leaves CUDA uninitialised.
    visible = 0 if config.accelerator == "cpu" else torch.cuda.device_count()
    if config.accelerator in ("cuda", "gpu") and not visible:
        raise UserError(
            f"trainer.accelerator={config.accelerator}, but no GPU is visible. Check the driver, or use cpu."
        )
    listed = config.devices if isinstance(config.devices, list) else None
    count = config.devices if isinstance(config.devices, int) and config.devices > 0 else None
    asked = len(listed) if listed else count

    launcher, ranks, local_ranks, nodes = _launched(visible) or (None, 1, 1, 1)
    if launcher is None:
        if config.num_nodes not in ("auto", 1):
            raise UserError(
                f"trainer.num_nodes={config.num_nodes} needs a launcher that starts a process for each rank. Run this "
                f"under `torchrun --nnodes={config.num_nodes} --nproc-per-node=N`, or srun with a task for each GPU."
            )
        ranks = local_ranks = asked or visible or 1
    elif launcher.one_per_node and config.num_nodes in ("auto", nodes):
        local_ranks = asked or visible or 1
        ranks, launcher = nodes * local_ranks, replace(launcher, rank=launcher.node * local_ranks)
    elif asked not in (None, local_ranks) or config.num_nodes not in ("auto", nodes):
        raise UserError(
            f"{launcher.name} started {local_ranks} processes on each of {nodes} nodes, but trainer.devices="
            f"{config.devices} and trainer.num_nodes={config.num_nodes}. Remove those two settings, or make them agree."
        )
    elif local_ranks < visible and not asked and launcher.rank == 0:
        logger.warning(
            f"{launcher.name} started {local_ranks} processes on a node with {visible} GPUs, so some GPUs are idle. "
            "Have it start one for each GPU."
        )

    gpus = tuple(listed or range(min(local_ranks, visible))) if visible else ()
    bound_by_slurm = launcher is not None and launcher.name == "SLURM" and visible == 1
    if gpus and (max(gpus) >= visible or (len(set(gpus)) < local_ranks and not bound_by_slurm)):
        raise UserError(
            f"{local_ranks} ranks on this node need a GPU each (trainer.devices={config.devices}), but {visible} are "
            "visible. Ask for fewer, or set trainer.accelerator=cpu."
        )
    return Topology(ranks, local_ranks, nodes, gpus, launcher)


def _launched(visible_gpus: int) -> _Started | None:
    """A launcher of one process leaves the rest to us."""
    env = os.environ
    try:
        has_rank = "RANK" in env and "WORLD_SIZE" in env
        if has_rank and "LOCAL_RANK" in env:
            return _by_torchrun(visible_gpus)
        if _slurm_tasks() > 1:
            return _by_slurm()
        return _one_per_node() if has_rank else None
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The launcher's environment is incomplete or wrong ({error}). Start the job with torchrun or srun, or "
            "unset RANK, WORLD_SIZE and SLURM_NTASKS."
        ) from error


def _by_torchrun(visible_gpus: int) -> _Started | None:
    """Or by a script that sets only some of its variables."""
    env = os.environ
    rank, local_rank, ranks = int(env["RANK"]), int(env["LOCAL_RANK"]), int(env["WORLD_SIZE"])
    if ranks == 1:
        return None
    local_ranks = int(env.get("LOCAL_WORLD_SIZE", max(local_rank + 1, min(ranks, visible_gpus or ranks))))
    node = int(env.get("GROUP_RANK", rank // local_ranks))
    nodes = int(env.get("GROUP_WORLD_SIZE", -(-ranks // local_ranks)))
    launcher = Launcher("torchrun", rank, local_rank, node, env["MASTER_ADDR"], int(env["MASTER_PORT"]))
    return launcher, ranks, local_ranks, nodes


def _one_per_node() -> _Started | None:
    """Kubeflow's RANK counts pods. Its WORLD_SIZE does too, unless the job sets nprocPerNode."""
    env = os.environ
    node, nodes = int(env["RANK"]), int(env.get("PET_NNODES", env["WORLD_SIZE"]))
    if nodes == 1:
        return None
    launcher = Launcher("Kubeflow", node, 0, node, env["MASTER_ADDR"], int(env["MASTER_PORT"]), one_per_node=True)
    return launcher, nodes, 1, nodes


def _slurm_tasks() -> int:
    """srun alone sets the step's count. In a shell that salloc or `srun --pty` opened, no other task runs this."""
    env, in_step = os.environ, "SLURM_STEP_NUM_TASKS" in os.environ
    in_shell = env.get("SLURM_JOB_NAME") in ("bash", "interactive") and (os.isatty(0) or not in_step)
    if in_shell or "SLURM_PROCID" not in env:
        return 1
    return int(env["SLURM_STEP_NUM_TASKS"] if in_step else env.get("SLURM_NTASKS", 1))


def _by_slurm() -> _Started:
    env, ranks = os.environ, _slurm_tasks()
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
    place = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), int(env.get("SLURM_NODEID", 0))
    node_list = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
    host = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(node_list)
    # Lightning's port, but another for each of an allocation's steps, which may run side by side.
    number = int(env.get("SLURM_JOB_ID", 0)) + 997 * int(env.get("SLURM_STEP_ID", 0))
    port = int(env.get("MASTER_PORT") or 15000 + number % 10000)
    return Launcher("SLURM", *place, host, port), ranks, max(-(-ranks // nodes), place[1] + 1), nodes
