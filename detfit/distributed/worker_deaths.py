"""A loader worker's death ends its rank under its own name, whatever code the news interrupts."""

import signal
from functools import cache
from types import FrameType

from detfit.errors import first_line


class WorkerDeath(BaseException):
    """Raised wherever the rank happens to be, so like KeyboardInterrupt it has to pass every `except Exception`."""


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
