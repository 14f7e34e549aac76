"""What this machine gives a rank: cores, shared memory, and GPUs that torch can use."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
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


def require_working_driver(gpus: Sequence[int | torch.device] = ()) -> None:
    """GPUs are counted through NVML, which answers under any driver. Only starting CUDA shows that it works.

    torch must also have kernels for `gpus`. It only warns if not, and fails at the first operation.
    """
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
    for gpu in gpus if torch.version.cuda else ():  # ROCm names its targets differently
        _require_kernels(gpu)


def _require_kernels(gpu: int | torch.device) -> None:
    """Code for `sm_XY` runs on X.Y and later X.Z. The driver compiles that for `compute_XY` for anything later."""
    capability = torch.cuda.get_device_capability(gpu)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built_for = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    usable = [own for kind, own in built_for if own <= capability and (kind == "compute" or own[0] == capability[0])]
    if usable or not built_for:
        return
    remedy = "Install a newer torch, or one for a newer CUDA (pytorch.org/get-started has the command)."
    if capability < min(own for _, own in built_for):
        remedy = f"The wheels for CUDA 12.6 go back to 5.0:\n  {_install_for_cuda_12()}"
    raise UserError(
        f"torch {torch.__version__} for CUDA {torch.version.cuda} has no kernels for {torch.cuda.get_device_name(gpu)} "
        f"(compute capability {capability[0]}.{capability[1]}). {remedy}\n"
        "To go on without this GPU, set trainer.devices to others, or trainer.accelerator=cpu."
    )


def _driver_advice() -> str:
    major = (torch.version.cuda or "").partition(".")[0]
    if major not in _LEAST_DRIVERS:
        return ""
    advice = f"This wheel needs NVIDIA driver {_LEAST_DRIVERS[major]} or later; nvidia-smi shows yours. "
    if major == "12":
        return advice
    return f"{advice}With driver {_LEAST_DRIVERS['12']} or later, run `{_install_for_cuda_12()}`. "


def _install_for_cuda_12() -> str:
    wheels = (f"{name}=={version(name).partition('+')[0]}+cu126" for name in ("torch", "torchvision"))
    return f"pip install {' '.join(wheels)} --index-url https://download.pytorch.org/whl/cu126"
