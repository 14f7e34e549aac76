"""Logs memory, warns of steady growth and says where it is, and saves the run before the kernel kills it."""

import multiprocessing
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch

from detfit.config.schema import Guards
from detfit.data.batches import RankBatch
from detfit.distributed import collectives
from detfit.distributed.rank import RankContext
from detfit.errors import DetfitError
from detfit.messages import logger
from detfit.training.guards import Guard, Verdict
from detfit.training.guards.memory_usage import MB, Headroom, HostLimits, Trend, private_bytes, proportional_bytes
from detfit.training.step import StepResult
from detfit.training.tracking.recorder import Recorder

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


class MemoryGuard(Guard):
    """Each rank follows its own processes at every step, and raises a flag for the slower measurement of all ranks."""

    def __init__(self, settings: Guards, context: RankContext, recorder: Recorder) -> None:
        self._settings, self._context, self._recorder, self._steps = settings, context, recorder, 0
        self._limits, self._process = HostLimits(), psutil.Process()
        self._trends: dict[str, Trend] = defaultdict(Trend)
        self._growth: dict[str, float] = {}
        self._reported: set[str] = set()
        self._measured_at = -float("inf")

    def flags(self, item: RankBatch) -> dict[str, bool]:
        self._steps += 1
        now, rank = time.monotonic(), f"rank {self._context.rank}"
        used = {rank: private_bytes(self._process)}
        for number, worker in enumerate(self._workers()):
            with suppress(psutil.Error):
                used[f"loader worker {number} of {rank}"] = private_bytes(worker)
        if self._context.device.type == "cuda":
            used[f"the GPU of {rank}"] = torch.cuda.memory_allocated()
        for name, value in used.items():
            self._trends[name].add(now, value)
            looks = self._steps % _LOOK_FOR_GROWTH_EVERY_STEPS == 0 and name not in self._reported
            if looks and (rate := self._trends[name].growth_per_second()):
                self._growth[name] = rate
        due = now - self._measured_at >= self._settings.memory_every_seconds
        tight = self._limits.tightest().share >= self._settings.memory_fraction
        return {"memory": due or tight or bool(self._growth)}

    def check(self, result: StepResult) -> Verdict | None:
        if "memory" not in result.flags:
            return None
        readings = collectives.all_gather(self._read())
        self._reported |= self._growth.keys()
        self._growth, self._measured_at = {}, time.monotonic()
        self._log(result.step, readings)
        for reading in readings:
            headroom = self._headroom(reading, readings)
            for name, rate in reading.growth.items():
                left = reading.gpu_free_bytes if "GPU" in name else headroom.limit - headroom.used
                logger.warning(
                    f"Memory is growing steadily in {name}, by {60 * rate / MB:.0f} MB a minute. At that rate it runs "
                    f"out in {left / rate / 60:.0f} minutes. Look for something there that keeps tensors or images."
                )
                self._recorder.add_event(result.step, "growth", process=name, mb_per_minute=60 * rate / MB)
            if headroom.share >= self._settings.memory_fraction:
                state = f"{headroom.used / MB:.0f} of {headroom.limit / MB:.0f} MB ({headroom.name})"
                advice = "Free some, or lower data.workers or micro_batch_size."
                return Verdict(DetfitError(f"Memory is nearly full on node {reading.node}: {state}. {advice}"))
        return None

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
        on_gpu = self._context.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else 0
        free = torch.cuda.mem_get_info()[1] - peak if on_gpu else 0
        own = proportional_bytes(self._process)
        return _Reading(self._context.node, own, workers, peak, self._limits.tightest(), self._growth, free)

    def _log(self, step: int, readings: list[_Reading]) -> None:
        ranks, workers = sum(r.rank_bytes for r in readings) / MB, sum(r.worker_bytes for r in readings) / MB
        values = {"host_mb": ranks + workers, "ranks_mb": ranks, "workers_mb": workers}
        if self._context.device.type == "cuda":
            values["gpu_peak_mb"] = max(reading.gpu_bytes for reading in readings) / MB
        self._recorder.add_event(step, "memory", **{name: round(value, 1) for name, value in values.items()})
        self._recorder.logger.log_metrics({f"memory/{name}": value for name, value in values.items()}, step)

    @staticmethod
    def _workers() -> list[psutil.Process]:
        workers = []
        for pid in sorted(child.pid for child in multiprocessing.active_children() if child.pid):
            with suppress(psutil.Error):
                workers.append(psutil.Process(pid))
        return workers
