"""What this machine gives a rank: cores, shared memory, and GPUs that torch can use."""

import os
import shutil
import sys
from pathlib import Path

import torch

from detfit.distributed.cgroups import cpu_quotas
from detfit.distributed.topology import Topology
from detfit.errors import UserError, first_line

_SHARED_MEMORY = Path("/dev/shm")
_LEAST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def usable_cores(topology: Topology) -> int:
    """The cores that one rank really has, by its affinity, its launcher and its cgroups' quotas."""
    own = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    together, env = own, os.environ
    if topology.is_slurm:  # where srun has bound each task to its cores, `own` is a share already
        for_tasks = int(env.get("SLURM_CPUS_PER_TASK", 0)) * topology.local_ranks
        together = for_tasks or int(env.get("SLURM_CPUS_ON_NODE", own))
    return max(1, min(own, int(min([together, *cpu_quotas()]) / topology.local_ranks)))


def shared_memory_bytes() -> int:
    """Free in /dev/shm. A system without that folder sets no such limit."""
    return shutil.disk_usage(_SHARED_MEMORY).free if _SHARED_MEMORY.exists() else sys.maxsize


def require_working_driver() -> None:
    """GPUs are counted through NVML, which answers under any driver. Only starting CUDA shows that it works."""
    if not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = first_line(error).partition(" Please ")[0].rstrip(".")  # torch's own advice names no version
        raise UserError(
            f"torch {torch.__version__} cannot use this machine's GPUs: {cause}. {_driver_advice()}"
            "To go on without a GPU, set trainer.accelerator=cpu."
        ) from None


def _driver_advice() -> str:
    major = (torch.version.cuda or "").partition(".")[0]
    if major not in _LEAST_DRIVERS:
        return ""
    advice = f"This wheel needs NVIDIA driver {_LEAST_DRIVERS[major]} or later; nvidia-smi shows yours. "
    if major == "12":
        return advice
    wheel = f"torch=={torch.__version__.partition('+')[0]}+cu126"
    return (
        f"{advice}With driver {_LEAST_DRIVERS['12']} or later, install {wheel} and its torchvision instead "
        "(pytorch.org/get-started has the command). "
    )
