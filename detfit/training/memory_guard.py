"""Logs memory, warns of steady growth and says where it is, and saves the run before the kernel kills it."""

import multiprocessing
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from lightning.pytorch import Trainer

from detfit.data.batches import Share
from detfit.distributed import collectives
from detfit.distributed.rank import Seat
from detfit.errors import DetfitError
from detfit.messages import logger
from detfit.training.agreement import StepOutcome
from detfit.training.guards import StepGuard
from detfit.training.memory import MB, Headroom, HostLimits, Trend, private_bytes, proportional_bytes
from detfit.training.module import DetectionModule
from detfit.training.recorder import record_event

_LOOK_FOR_GROWTH_EVERY_STEPS = 5


@dataclass(frozen=True)
class _Reading:
    node: int
    rank_bytes: int
    worker_bytes: int
    gpu_bytes: int
    headroom: Headroom
    growth: dict[str, float]  # bytes a second, by process
    gpu_free_bytes: int


class MemoryGuard(StepGuard):
    """Each rank follows its own processes at every step. The dearer, shared measurement needs a vote."""

    def __init__(self, module: DetectionModule, seat: Seat) -> None:
        super().__init__(module)
        self._seat, self._settings = seat, module.config.guards
        self._limits, self._process = HostLimits(), psutil.Process()
        self._trends: dict[str, Trend] = defaultdict(Trend)
        self._growth: dict[str, float] = {}
        self._reported: set[str] = set()
        self._measured_at = -float("inf")

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        now, rank = time.monotonic(), f"rank {self._seat.rank.number}"
        used = {rank: private_bytes(self._process)}
        for number, worker in enumerate(self._workers()):
            with suppress(psutil.Error):
                used[f"loader worker {number} of {rank}"] = private_bytes(worker)
        if self._seat.device.type == "cuda":
            used[f"the GPU of {rank}"] = torch.cuda.memory_allocated()
        for name, value in used.items():
            self._trends[name].add(now, value)
            looks = trainer.global_step % _LOOK_FOR_GROWTH_EVERY_STEPS == 0 and name not in self._reported
            if looks and (rate := self._trends[name].growth_per_second()):
                self._growth[name] = rate
        due = now - self._measured_at >= self._settings.memory_every_seconds
        tight = self._limits.tightest().share >= self._settings.memory_fraction
        self.module.votes.measure_memory = due or tight or bool(self._growth)

    def check(self, trainer: Trainer, outcome: StepOutcome, share: Share) -> None:
        if not outcome.agreement.votes.measure_memory:
            return
        readings = collectives.all_gather(self._read())
        self._reported |= self._growth.keys()
        self._growth, self._measured_at = {}, time.monotonic()
        self._log(trainer, readings)
        for reading in readings:
            headroom = self._headroom(reading, readings)
            for name, rate in reading.growth.items():
                left = reading.gpu_free_bytes if "GPU" in name else headroom.limit - headroom.used
                logger.warning(
                    f"Memory is growing steadily in {name}, by {60 * rate / MB:.0f} MB a minute. At that rate it runs "
                    f"out in {left / rate / 60:.0f} minutes. Look for something there that keeps tensors or images."
                )
                record_event(self.module.job, trainer, "growth", process=name, mb_per_minute=60 * rate / MB)
            if headroom.share >= self._settings.memory_fraction:
                self.module.abort = DetfitError(
                    f"Memory is nearly full on node {reading.node}: {headroom.used / MB:.0f} of "
                    f"{headroom.limit / MB:.0f} MB ({headroom.name}). Free some, or lower "
                    "data.workers or micro_batch_size."
                )

    def _headroom(self, reading: _Reading, readings: list[_Reading]) -> Headroom:
        if self._settings.memory_limit_mb is None:
            return reading.headroom
        used = sum(other.rank_bytes + other.worker_bytes for other in readings if other.node == reading.node)
        configured = Headroom("guards.memory_limit_mb", used, self._settings.memory_limit_mb * MB)
        return max(reading.headroom, configured, key=lambda headroom: headroom.share)

    def _read(self) -> _Reading:
        workers = 0
        for worker in self._workers():
            with suppress(psutil.Error):
                workers += proportional_bytes(worker)
        on_gpu = self._seat.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else 0
        free = torch.cuda.mem_get_info()[1] - peak if on_gpu else 0
        own = proportional_bytes(self._process)
        return _Reading(self._seat.rank.node, own, workers, peak, self._limits.tightest(), self._growth, free)

    def _log(self, trainer: Trainer, readings: list[_Reading]) -> None:
        ranks, workers = sum(r.rank_bytes for r in readings) / MB, sum(r.worker_bytes for r in readings) / MB
        values = {"host_mb": ranks + workers, "ranks_mb": ranks, "workers_mb": workers}
        if self._seat.device.type == "cuda":
            values["gpu_peak_mb"] = max(reading.gpu_bytes for reading in readings) / MB
        record_event(self.module.job, trainer, "memory", **{name: round(value, 1) for name, value in values.items()})
        for sink in trainer.loggers:
            sink.log_metrics({f"memory/{name}": value for name, value in values.items()}, trainer.global_step)

    @staticmethod
    def _workers() -> list[psutil.Process]:
        workers = []
        for pid in sorted(child.pid for child in multiprocessing.active_children() if child.pid):
            with suppress(psutil.Error):
                workers.append(psutil.Process(pid))
        return workers
