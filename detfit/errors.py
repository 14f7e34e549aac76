"""The ways in which a command ends early, each with its exit code."""

import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

from detfit.redaction import redact

_OUT_OF_MEMORY = re.compile(
    "can't allocate|out of memory|OutOfMemoryError|bad_alloc"
    "|STATUS_ALLOC_FAILED"  # cuBLAS, and cuDNN 8
    "|(HOST|DEVICE)_ALLOCATION_FAILED"  # cuDNN 9
    "|unable to find an engine"  # torch, once every way to run a convolution has failed to get its workspace
)
_NO_ROOM = re.compile("failed to map segment|cannot allocate memory|can't start new thread|out of memory", re.I)
_LEAST_ROOM_BYTES = 2**26


class DetfitError(Exception):
    """A failure that its message explains in full, so the command line shows no traceback."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class UserError(DetfitError):
    """The config or the data is wrong. The message gives the cause and the remedy."""

    exit_code = 2


class OutageError(DetfitError):
    """A disk or a server is away or full, which may pass."""


class BrokenJobError(DetfitError):
    """A process died or hung, or memory ran short. Starting again may cure it.

    `kind` says what happened in a few words, which are the same if it happens again. `culprits` are the ranks whose
    devices may be at fault.
    """

    def __init__(self, message: str, kind: str = "", culprits: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.kind, self.culprits, self.step = kind, list(culprits), 0


class StoppedError(DetfitError):
    """A signal ended the command. A training run has been saved by then."""

    exit_code = 143

    def __init__(self, message: str, signal_number: int = signal.SIGTERM) -> None:
        super().__init__(message)
        if signal_number == signal.SIGINT:
            self.exit_code = 130


def is_outage(error: BaseException) -> TypeGuard[OSError]:
    """Whether a file could not be reached, as opposed to decoded. A decoder's `OSError` has no number."""
    return isinstance(error, ConnectionError | TimeoutError) or (isinstance(error, OSError) and bool(error.errno))


def is_out_of_memory(error: BaseException) -> bool:
    """By its words: torch has a class for it only on a GPU, and its libraries have none."""
    is_native = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(repr(error))
    return isinstance(error, MemoryError) or bool(is_native)


def is_short_of_memory(error: BaseException) -> bool:
    """Also where a cap on the address space keeps a library from loading, or a thread from starting."""
    if is_out_of_memory(error) or _NO_ROOM.search(str(error)) or _has_met_address_space_limit():
        return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_short_of_memory(cause)


def _has_met_address_space_limit() -> bool:
    """At `ulimit -v`, native code fails in all manner of words, such as "could not create a primitive"."""
    if sys.platform != "linux":
        return False
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    peak = re.search(r"VmPeak:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return limit != resource.RLIM_INFINITY and peak is not None and 1024 * int(peak[1]) > limit - _LEAST_ROOM_BYTES


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(redact(str(error)).strip().splitlines()), type(error).__name__)[:300]
