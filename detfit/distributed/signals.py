"""Stop signals only set a flag. The ranks agree on it at the end of a step, where saving is safe."""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

_PR_SET_PDEATHSIG = 1

_shielded: set[int] = set()


def stop_signals() -> list[signal.Signals]:
    is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    always = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    return always if is_nohup else [*always, signal.SIGHUP]


@contextmanager
def handled_by(handler: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in stop_signals()}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old or signal.SIG_DFL)


@contextmanager
def noticed_by(note: Callable[[int], None]) -> Iterator[None]:
    """Like `handled_by`, but also while the main thread waits in a collective, where Python runs no handler."""
    (reading, writing), numbers = os.pipe(), stop_signals()
    os.set_blocking(writing, False)

    def listen() -> None:
        while received := os.read(reading, 1):
            if received[0] in numbers:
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
    """A process started in here ignores the stop signals from its first instruction, until it calls `unblock`.

    Schedulers signal whole process groups. A loader worker that died of it would make its rank raise before it can
    save, so workers never unblock.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def noted(numbers: Sequence[int], note: Callable[[int], None]) -> Iterator[None]:
    """For a process that is the user's: its own handlers still run, and children forked in here are shielded."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle(number: int, frame: FrameType | None) -> None:
        note(number)
        if callable(own := previous[number]):
            own(number, frame)

    previous = {number: signal.signal(number, handle) for number in numbers}
    _shielded.update(numbers)
    try:
        yield
    finally:
        _shielded.clear()
        for number, own in previous.items():
            signal.signal(number, own or signal.SIG_DFL)


def _shield_child() -> None:
    """A signal to the whole group would kill a loader worker before its rank can save. Its parent's still ends it."""
    numbers, parent = set(_shielded), os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo(numbers).si_pid != parent:
            pass
        os._exit(0)

    if numbers and sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=listen, daemon=True).start()


os.register_at_fork(after_in_child=_shield_child)


def unblock() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())


def die_with(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


class Parent:
    """This process, as the first argument of `run_as_child`.

    A spawned child imports torch while it unpickles the other arguments, which takes seconds. Unpickling this one
    calls `die_with` before that.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()

    def __reduce__(self) -> tuple[Callable[[int], None], tuple[int]]:
        return die_with, (self.pid,)


def run_as_child(parent: Parent | None, main: Callable[..., object], *arguments: object) -> None:
    """The target for a process that must not outlive its parent."""
    if parent is not None:  # forked, so nothing was unpickled
        die_with(parent.pid)
    main(*arguments)
