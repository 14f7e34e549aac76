"""Measuring memory, and telling a leak from a warm-up or a heavy batch."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from detfit.distributed import cgroups

MB = 2**20

_BLOCKS = 5
_LEAST_SAMPLES = 30
_MOST_SAMPLES = 400
_LEAST_GROWTH_BYTES = 128 * MB  # the heap alone can creep by half of this as a run warms up
_LEAST_GROWTH_SHARE = 0.1
_LEAST_BLOCK_SHARE = 0.5  # of the mean growth between blocks


@dataclass(frozen=True)
class Headroom:
    name: str
    used: float
    limit: float

    @property
    def share(self) -> float:
        return self.used / self.limit


def private_bytes(process: psutil.Process) -> int:
    """Resident memory less mapped files and shared memory. Cheap enough for every step."""
    info = process.memory_info()
    return info.rss - getattr(info, "shared", 0)


def proportional_bytes(process: psutil.Process) -> int:
    """Each shared page is divided among its users, so a sum over processes counts it once."""
    info = process.memory_full_info()
    return getattr(info, "pss", info.uss)


class HostLimits:
    """The machine's memory, and the limit of every cgroup that this process is in."""

    def __init__(self, membership: Path = cgroups.MEMBERSHIP, mount: Path = cgroups.MOUNT) -> None:
        self._cgroups: list[tuple[Path, int]] = []
        for folder in cgroups.folders("memory", membership, mount):
            for limit, usage in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
                if (folder / limit).exists() and (text := (folder / limit).read_text().strip()).isdigit():
                    self._cgroups.append((folder / usage, int(text)))

    def tightest(self) -> Headroom:
        machine = psutil.virtual_memory()
        found = [Headroom("the machine's memory", machine.total - machine.available, machine.total)]
        for usage, limit in self._cgroups:
            stat = dict(line.split() for line in (usage.parent / "memory.stat").read_text().splitlines())
            # The kernel gives up cached files before it kills anything.
            cached = sum(int(stat.get(f"total_{key}", stat.get(key, 0))) for key in ("inactive_file", "active_file"))
            found.append(Headroom("the cgroup's limit", int(usage.read_text()) - cached, limit))
        return max(found, key=lambda headroom: headroom.share)


class Trend:
    """One process's memory over time, in constant space: the lowest value of ever longer stretches."""

    def __init__(self) -> None:
        self._samples: list[tuple[float, float]] = []
        self._stretch: list[tuple[float, float]] = []
        self._stretch_length = 1

    def add(self, seconds: float, used: float) -> None:
        self._stretch.append((seconds, used))
        if len(self._stretch) < self._stretch_length:
            return
        self._samples.append(_lowest(self._stretch))
        self._stretch.clear()
        if len(self._samples) == _MOST_SAMPLES:
            self._samples = [_lowest(self._samples[i : i + 2]) for i in range(0, _MOST_SAMPLES, 2)]
            self._stretch_length *= 2

    def growth_per_second(self) -> float | None:
        """The rate of steady growth, or None.

        The first quarter is warm-up. In the rest, or its later half, the floor has to rise from each block to the next
        at about one pace. A heavy batch does not lift a floor, a single jump lifts only one, and a warm-up slows down.
        """
        for skipped in (len(self._samples) // 4, 5 * len(self._samples) // 8):
            window = self._samples[skipped:]
            if len(window) < _LEAST_SAMPLES:
                continue
            edges = [len(window) * block // _BLOCKS for block in range(_BLOCKS + 1)]
            floors = [_lowest(window[start:stop]) for start, stop in pairwise(edges)]
            (first_time, first), (last_time, last) = floors[0], floors[-1]
            least_rise = _LEAST_BLOCK_SHARE * (last - first) / (_BLOCKS - 1)
            large = last - first > max(_LEAST_GROWTH_BYTES, _LEAST_GROWTH_SHARE * first)
            if large and all(after - before >= least_rise for (_, before), (_, after) in pairwise(floors)):
                return (last - first) / (last_time - first_time)
        return None


def _lowest(samples: list[tuple[float, float]]) -> tuple[float, float]:
    return min(samples, key=lambda sample: sample[1])
