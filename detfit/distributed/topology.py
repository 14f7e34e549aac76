"""Where a job runs: what the config asks for, reconciled with what a launcher has already started."""

import os
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments import SLURMEnvironment

from detfit.config.schema import Trainer
from detfit.errors import UserError


@dataclass(frozen=True)
class Launcher:
    """torchrun or srun, which started this process as one rank."""

    name: str
    rank: int
    local_rank: int
    node: int
    host: str
    port: int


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

    launcher, ranks, local_ranks, nodes = _launched() or (None, 1, 1, 1)
    if launcher is None:
        if config.num_nodes not in ("auto", 1):
            raise UserError(
                f"trainer.num_nodes={config.num_nodes} needs a launcher that starts a process for each rank. Run this "
                f"under `torchrun --nnodes={config.num_nodes} --nproc-per-node=N`, or srun with a task for each GPU."
            )
        ranks = local_ranks = asked or visible or 1
    elif asked not in (None, local_ranks) or config.num_nodes not in ("auto", nodes):
        raise UserError(
            f"{launcher.name} started {local_ranks} processes on each of {nodes} nodes, but trainer.devices="
            f"{config.devices} and trainer.num_nodes={config.num_nodes}. Remove those two settings, or make them agree."
        )

    gpus = tuple(listed or range(min(local_ranks, visible))) if visible else ()
    bound_by_slurm = launcher is not None and launcher.name == "SLURM" and visible == 1
    if gpus and (max(gpus) >= visible or (len(set(gpus)) < local_ranks and not bound_by_slurm)):
        raise UserError(
            f"{local_ranks} ranks on this node need a GPU each (trainer.devices={config.devices}), but {visible} are "
            "visible. Ask for fewer, or set trainer.accelerator=cpu."
        )
    return Topology(ranks, local_ranks, nodes, gpus, launcher)


def _launched() -> tuple[Launcher, int, int, int] | None:
    """The launcher with its counts of ranks, local ranks and nodes. A launcher of one process leaves the rest to us."""
    env = os.environ
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            ranks = int(env["WORLD_SIZE"])
            if ranks == 1:
                return None
            number = int(env["RANK"])
            local_ranks = int(env.get("LOCAL_WORLD_SIZE", ranks))
            place = number, int(env.get("LOCAL_RANK", number)), int(env.get("GROUP_RANK", number // local_ranks))
            nodes = int(env.get("GROUP_WORLD_SIZE", -(-ranks // local_ranks)))
            return Launcher("torchrun", *place, env["MASTER_ADDR"], int(env["MASTER_PORT"])), ranks, local_ranks, nodes
        # In an interactive allocation the variables describe tasks that nobody has started.
        if (
            "SLURM_PROCID" in env
            and int(env.get("SLURM_NTASKS", 1)) > 1
            and env.get("SLURM_JOB_NAME") not in ("bash", "interactive")
        ):
            ranks = int(env["SLURM_NTASKS"])
            nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
            place = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), int(env.get("SLURM_NODEID", 0))
            node_list = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "127.0.0.1")
            host = env.get("MASTER_ADDR") or SLURMEnvironment.resolve_root_node_address(node_list)
            port = int(env.get("MASTER_PORT") or 15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000)  # as in Lightning
            local_ranks = max(-(-ranks // nodes), place[1] + 1)
            return Launcher("SLURM", *place, host, port), ranks, local_ranks, nodes
    except (KeyError, ValueError) as error:
        raise UserError(
            f"The launcher's environment is incomplete or wrong ({error}). Start the job with torchrun or srun, or "
            "unset RANK, WORLD_SIZE and SLURM_NTASKS."
        ) from error
    return None
