"""Loader workers: they ignore stop signals, end with their rank, and are named when they die."""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Generator
from functools import cache, partial
from types import FrameType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from detfit.distributed import signals
from detfit.distributed.machine import shared_memory_bytes, usable_cores
from detfit.distributed.topology import Topology
from detfit.errors import DetfitError, UserError, first_line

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


def load(items: Any, indices: range, workers: int | None, topology: Topology) -> Generator[Any, None, None]:
    """`items[i]` for each index, made ahead of time by `workers` processes. None: as many as suit the machine."""
    workers = min(len(indices), worker_count(workers, topology))
    loader = DataLoader(
        items,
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
    if workers:
        _escalate_worker_deaths()
    for item in iterator:
        if isinstance(item, DetfitError):
            del iterator  # which ends the workers; the traceback would keep them
            raise item
        yield item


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


class WorkerDeath(BaseException):
    """Raised wherever the rank happens to be, so like KeyboardInterrupt it has to pass every `except Exception`."""


@cache
def _escalate_worker_deaths() -> None:
    """Call once loader workers have started. torch then has a SIGCHLD handler, which raises a plain RuntimeError."""
    check_workers = signal.getsignal(signal.SIGCHLD)
    if not callable(check_workers):
        return

    def escalate(number: int, frame: FrameType | None) -> None:
        try:
            check_workers(number, frame)
        except RuntimeError as error:
            raise WorkerDeath(first_line(error)) from None

    signal.signal(signal.SIGCHLD, escalate)


def worker_death_behind(error: BaseException | None) -> WorkerDeath | None:
    """The code that a death interrupts may fail in its turn, as torch.save does."""
    while error is not None and not isinstance(error, WorkerDeath):
        error = error.__context__
    return error
