"""Loader workers: they ignore stop signals, end with their rank, and are named when they die."""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from detfit.distributed import collectives, signals
from detfit.distributed.failures import as_failure
from detfit.distributed.machine import shared_memory_bytes, usable_cores
from detfit.distributed.retry import RetryPolicy
from detfit.distributed.topology import Topology
from detfit.errors import BrokenJobError, DetfitError, OutageError, UserError, first_line

_MOST_AUTOMATIC_WORKERS = 4
_ITEMS_AHEAD = 2  # for each worker
_MB = 2**20
_MORE_SHARED_MEMORY = "Enlarge it (Docker: --shm-size=8g; Kubernetes: an emptyDir there, with medium: Memory)"


def worker_count(asked: int | None, topology: Topology) -> int:
    """For each rank. None: as many as suit its cores."""
    if asked is not None:
        return asked
    return min(_MOST_AUTOMATIC_WORKERS, max(1, usable_cores(topology) - 1)) if topology.gpus else 0


def require_shared_memory(item_bytes: int, asked: int | None, topology: Topology) -> None:
    """Items reach a rank through /dev/shm, which holds those that are made ahead and the one in use."""
    workers, free = worker_count(asked, topology), shared_memory_bytes()
    needed = topology.local_ranks * (workers * _ITEMS_AHEAD + 1) * item_bytes
    if workers and needed > free:
        fitting = max(0, (free // (topology.local_ranks * item_bytes) - 1) // _ITEMS_AHEAD)
        raise UserError(
            f"/dev/shm has {free / _MB:.0f} MB free, and this node's loader workers need about {needed / _MB:.0f} MB "
            f"for their batches. {_MORE_SHARED_MEMORY}, or set data.workers={fitting}."
        )


def load(
    items: Any, indices: range, workers: int | None, topology: Topology, retries: RetryPolicy | None = None
) -> Generator[Any, None, None]:
    """`items[i]` for each index, made ahead of time by `workers` processes. None: as many as suit the machine.

    Any failure is a `DetfitError`. With `retries`, an item that has met an outage is made again in this process.
    """
    workers = min(len(indices), worker_count(workers, topology))
    loader = DataLoader(
        _Attempts(items, collectives.rank()),
        batch_size=None,
        sampler=indices,
        num_workers=workers,
        prefetch_factor=_ITEMS_AHEAD if workers else None,
        collate_fn=_in_shared_memory if workers else None,
        pin_memory=bool(topology.gpus),
        worker_init_fn=partial(_start_worker, os.getpid()),
        # Forked workers share the index's pages.
        multiprocessing_context=multiprocessing.get_context("fork") if workers and sys.platform == "linux" else None,
    )
    with signals.blocked():
        iterator = iter(loader)
    fetch = partial(_worker_deaths().next_of, iterator) if workers else partial(next, iterator)
    try:
        for index in indices:
            if isinstance(item := fetch(), OutageError) and retries:
                item = retries.call(partial(items.__getitem__, index))
            if isinstance(item, DetfitError):
                raise item
            yield item
    finally:
        del iterator, fetch  # which ends the workers; a traceback would keep them


@dataclass(frozen=True)
class _Attempts(Dataset[Any]):
    """An item or its error. Raised in a worker, that would come back inside two tracebacks and end the loader."""

    items: Any
    rank: int

    def __getitem__(self, index: int) -> Any:
        try:
            return self.items[index]
        except Exception as error:
            return as_failure(error, self.rank, "loading")


def _in_shared_memory(item: Any) -> Any:
    """Left to the worker's queue, the move would fail in a thread that drops the item, and the rank would wait."""
    try:
        _TensorSharer(io.BytesIO()).dump(item)
    except RuntimeError as error:
        return DetfitError(
            f"A loader worker could not put a batch in /dev/shm: {first_line(error)}. {_MORE_SHARED_MEMORY}, or lower "
            "data.workers."
        )
    return item


class _TensorSharer(pickle.Pickler):
    """Pickling finds an item's tensors, whatever holds them."""

    def persistent_id(self, value: Any) -> int | None:
        return id(value.share_memory_()) if isinstance(value, Tensor) else None


def _start_worker(rank_pid: int, worker_id: int) -> None:
    signals.die_with(rank_pid)
    gc.freeze()  # a collection would touch, and so copy, every object inherited from the rank


class _WorkerDeaths:
    """Holds a worker's death back until the rank asks for an item, where it can still save.

    torch would raise it from a SIGCHLD handler, wherever the rank happens to be.
    """

    def __init__(self) -> None:
        self._check_workers, self._death, self._fetching = signal.getsignal(signal.SIGCHLD), "", False
        if callable(self._check_workers):
            signal.signal(signal.SIGCHLD, self._notice)

    def next_of(self, iterator: Iterator[Any]) -> Any:
        try:
            self._fetching = True
            if not self._death:
                return next(iterator)
        except (RuntimeError, OSError, EOFError) as error:  # also from an item whose worker has died since
            self._death = self._death or first_line(error)
        finally:
            self._fetching = False
        lost, death, self._death = f"{collectives.rank()} lost a loader worker", self._death, ""
        return BrokenJobError(f"Rank {lost}: {death} If memory ran out, lower data.workers.", f"rank {lost}")

    def _notice(self, number: int, frame: FrameType | None) -> None:
        assert callable(self._check_workers)
        try:
            self._check_workers(number, frame)
        except RuntimeError as error:
            self._death = self._death or first_line(error)
            if self._fetching:  # the rank may be waiting for the rest of that worker's message
                raise


_worker_deaths = cache(_WorkerDeaths)  # call it once workers have started, when torch has its handler
