"""Stop signals only set a flag. The ranks agree on it at the end of a step, where saving is safe."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType

from detfit.errors import first_line

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1


class WorkerDeath(BaseException):
    """Raised wherever the rank happens to be, so like KeyboardInterrupt it has to pass every `except Exception`."""


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old or signal.SIG_DFL)


@contextmanager
def noticed_by(note: Callable[[int], None]) -> Iterator[None]:
    """Like `handled_by`, but also while the main thread waits in a collective, where Python runs no handler."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def listen() -> None:
        while received := os.read(reading, 1):
            if received[0] in STOP_SIGNALS:
                note(received[0])

    threading.Thread(target=listen, daemon=True).start()
    previous = signal.set_wakeup_fd(writing)
    try:
        with handled_by(note):
            yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writing)


@contextmanager
def blocked() -> Iterator[None]:
    """A process started in here is deaf to the stop signals from its first instruction, until it calls `unblock`.

    Schedulers signal whole process groups. A loader worker that died of it would make its rank raise before it can
    save, so workers never unblock.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@cache
def escalate_worker_deaths() -> None:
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


def die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)
