"""Loader workers: they ignore stop signals, end with their rank, and are named when they die."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Generator
from functools import cache, partial
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from detfit.distributed import signals
from detfit.distributed.topology import Topology
from detfit.errors import first_line

_MOST_AUTOMATIC_WORKERS = 4


def load(items: Any, indices: range, workers: int | None, topology: Topology) -> Generator[Any, None, None]:
    """`items[i]` for each index, made ahead of time by `workers` processes. None: as many as suit the machine."""
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        workers = min(_MOST_AUTOMATIC_WORKERS, max(1, cores // topology.local_ranks - 1)) if topology.gpus else 0
    workers = min(len(indices), workers)
    loader = DataLoader(
        items,
        batch_size=None,
        sampler=indices,
        num_workers=workers,
        pin_memory=bool(topology.gpus),
        worker_init_fn=partial(_start_worker, os.getpid()),
        # Forked workers share the index's pages.
        multiprocessing_context=multiprocessing.get_context("fork") if workers and sys.platform == "linux" else None,
    )
    with signals.blocked():
        iterator = iter(loader)
    if workers:
        _escalate_worker_deaths()
    yield from iterator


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
