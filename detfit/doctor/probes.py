"""What runs inside a trial: measurements of the devices, and callbacks for the trainer."""

import platform
import resource
import socket
import sys
import threading
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from detfit.config.schema import Config
from detfit.distributed import collectives, machine
from detfit.distributed.external import run_as_rank
from detfit.distributed.launch import launch
from detfit.distributed.memory_usage import MB
from detfit.distributed.rank import RankContext
from detfit.distributed.topology import Topology
from detfit.models.build import ModelSpec, build_detector, resize_for
from detfit.models.precision import fastest_precision
from detfit.models.profiling import OperationCounter
from detfit.models.synthetic import synthetic_batch
from detfit.storage import write_json

_BUCKET_BYTES = 25 * MB  # as in DDP
_ROUNDS = 20


def describe_host(topology: Topology) -> dict[str, Any]:
    versions = {name: version(name) for name in ("detfit", "torch", "torchvision", "lightning")}
    versions["python"] = platform.python_version()
    if topology.gpus:
        versions |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    memory = {"shared_memory_bytes": machine.shared_memory_bytes(), "cores": machine.usable_cores(topology)}
    return {"host": socket.gethostname(), "versions": versions} | memory


def describe_devices(topology: Topology) -> dict[str, Any]:
    if not topology.gpus:  # any CPU can try bf16, if slowly
        model = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
        return {"models": [model], "precision": "bf16-mixed"}
    machine.require_working_driver(topology.gpus)
    torch.cuda.set_device(topology.gpus[0])
    models = [torch.cuda.get_device_name(gpu) for gpu in topology.gpus]
    return {"models": models, "precision": fastest_precision(on_gpu=True)}


def time_all_reduce(hang_seconds: float, topology: Topology) -> dict[str, Any]:
    start_ranks = run_as_rank if topology.launcher else launch
    return start_ranks(_time_all_reduce, topology, hang_seconds)


def _time_all_reduce(context: RankContext, _watchdog: object = None) -> dict[str, Any]:
    ranks = context.topology.ranks
    values = torch.full((_BUCKET_BYTES // 4,), context.rank + 1.0, device=context.device)
    collectives.sum_in_place(values)
    (wrong,) = collectives.count_ranks(bool((values != ranks * (ranks + 1) / 2).any()))
    start = time.perf_counter()
    for _ in range(_ROUNDS):
        collectives.sum_in_place(values.zero_())
    values[0].item()  # NCCL returns before it is done
    # The bus bandwidth of nccl-tests, which compares across rank counts.
    rate = 2 * (ranks - 1) / ranks * _BUCKET_BYTES * _ROUNDS / (time.perf_counter() - start)
    return {"backend": str(dist.get_backend()), "gb_per_second": rate / 1e9, "wrong_ranks": wrong}


def count_in_a_pass(config: Config, topology: Topology) -> dict[str, int]:
    """Of one forward and backward pass over a micro-batch."""
    device, spec = RankContext(topology, 0, 0, 0).device, ModelSpec(["shape"], [0], max_detections=100)
    model = build_detector(config, spec).to(device).train()
    batch = synthetic_batch([2, 0, 3, 1], resize_for(config, spec, model.pad_multiple), 1, masks=True).to(device)
    for _ in range(2):  # the first fills the caches
        with OperationCounter() as counts:
            torch.stack([term.sum() for term in model.losses(batch).values()]).sum().backward()
    return {"host_reads": counts.host_reads, "operations": counts.operations}


class Stall(Callback):
    """Leaves the last rank stuck in its second step."""

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == 1 and trainer.global_rank == trainer.world_size - 1:
            threading.Event().wait()


class Stopwatch(Callback):
    """Writes each rank's speed after the warm-up, and its peak memory, to stopwatch.json in the run folder."""

    def __init__(self, warm_up_steps: int) -> None:
        self._warm_up_steps = warm_up_steps
        self._starts: list[float] = []
        self._ends: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self._starts.append(time.perf_counter())

    def on_train_batch_end(self, *_: Any) -> None:
        self._ends.append(time.perf_counter())  # every step reads its loss, so the GPU cannot lag behind

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, device = len(self._ends) - self._warm_up_steps, pl_module.device
        seconds = self._ends[-1] - self._ends[-steps - 1]
        host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        own = {
            "step_seconds": seconds / steps,
            "waiting": 1 - (sum(self._ends[-steps:]) - sum(self._starts[-steps:])) / seconds,
            "host_mb": host_bytes / MB,
            "gpu_mb": torch.cuda.max_memory_reserved(device) / MB if device.type == "cuda" else 0,
        }
        if by_rank := collectives.gather(own):
            write_json(Path(trainer.default_root_dir) / "stopwatch.json", by_rank)
