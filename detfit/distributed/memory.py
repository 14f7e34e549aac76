"""Follows the memory of all ranks and their loader workers, and says where it grows."""

import multiprocessing
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil
import torch

from detfit.distributed import collectives
from detfit.distributed.memory_usage import MB, Headroom, HostLimits, Trend, private_bytes, proportional_bytes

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


class Growth(NamedTuple):
    process: str
    mb_per_minute: float
    minutes_left: float

    def __str__(self) -> str:
        return (
            f"Memory is growing steadily in {self.process}, by {self.mb_per_minute:.0f} MB a minute. At that rate it "
            f"runs out in {self.minutes_left:.0f} minutes. Look for something there that keeps tensors or images."
        )


class MemoryReport(NamedTuple):
    """Equal on all ranks."""

    megabytes: dict[str, float]
    growth: list[Growth]  # each process once in a run
    nearly_full: str | None  # where, and how full


class MemoryMonitor:
    """Each rank follows its own processes at every step. The measurement of all ranks is slower, and made on demand."""

    def __init__(
        self, every_seconds: float, fraction: float, limit_mb: float | None, node: int, device: torch.device
    ) -> None:
        self._every_seconds, self._fraction, self._limit_mb = every_seconds, fraction, limit_mb
        self._node, self._on_gpu = node, device.type == "cuda"
        self._limits, self._process = HostLimits(), psutil.Process()
        self._trends: dict[str, Trend] = defaultdict(Trend)
        self._growth: dict[str, float] = {}
        self._reported: set[str] = set()
        self._steps, self._measured_at = 0, -float("inf")

    def sample(self) -> bool:
        """Call at each step. Returns whether this rank wants all to `measure`."""
        self._steps += 1
        now, rank = time.monotonic(), f"rank {collectives.rank()}"
        used = {rank: private_bytes(self._process)}
        for number, worker in enumerate(_workers()):
            with suppress(psutil.Error):
                used[f"loader worker {number} of {rank}"] = private_bytes(worker)
        if self._on_gpu:
            used[f"the GPU of {rank}"] = torch.cuda.memory_allocated()
        for name, value in used.items():
            self._trends[name].add(now, value)
            looks = self._steps % _LOOK_FOR_GROWTH_EVERY_STEPS == 0 and name not in self._reported
            if looks and (rate := self._trends[name].growth_per_second()):
                self._growth[name] = rate
        due = now - self._measured_at >= self._every_seconds
        return due or bool(self._growth) or self._limits.tightest().share >= self._fraction

    def measure(self) -> MemoryReport:
        """All ranks call this."""
        readings, growth, nearly_full = collectives.all_gather(self._read()), [], None
        self._reported |= self._growth.keys()
        self._growth, self._measured_at = {}, time.monotonic()
        for reading in readings:
            room = self._headroom(reading, readings)
            for name, rate in reading.growth.items():
                left = reading.gpu_free_bytes if "GPU" in name else room.limit - room.used
                growth.append(Growth(name, 60 * rate / MB, left / rate / 60))
            if room.share >= self._fraction:
                state = f"{room.used / MB:.0f} of {room.limit / MB:.0f} MB ({room.name})"
                nearly_full = f"Memory is nearly full on node {reading.node}: {state}."
        ranks, workers = sum(r.rank_bytes for r in readings) / MB, sum(r.worker_bytes for r in readings) / MB
        megabytes = {"host_mb": ranks + workers, "ranks_mb": ranks, "workers_mb": workers}
        if self._on_gpu:
            megabytes["gpu_peak_mb"] = max(reading.gpu_bytes for reading in readings) / MB
        return MemoryReport(megabytes, growth, nearly_full)

    def _headroom(self, reading: _Reading, readings: list[_Reading]) -> Headroom:
        if self._limit_mb is None:
            return reading.headroom
        used = sum(other.rank_bytes + other.worker_bytes for other in readings if other.node == reading.node)
        configured = Headroom("the configured limit_mb", used, self._limit_mb * MB)
        return max(reading.headroom, configured, key=lambda headroom: headroom.share)

    def _read(self) -> _Reading:
        workers = 0
        for worker in _workers():
            with suppress(psutil.Error):
                workers += proportional_bytes(worker)
        peak = torch.cuda.max_memory_allocated() if self._on_gpu else 0
        free = torch.cuda.mem_get_info()[1] - peak if self._on_gpu else 0
        own = proportional_bytes(self._process)
        return _Reading(self._node, own, workers, peak, self._limits.tightest(), self._growth, free)


def _workers() -> list[psutil.Process]:
    workers = []
    for pid in sorted(child.pid for child in multiprocessing.active_children() if child.pid):
        with suppress(psutil.Error):
            workers.append(psutil.Process(pid))
    return workers
