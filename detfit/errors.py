"""The ways in which a command ends early, each with its exit code."""

import re
import signal
from collections.abc import Sequence

# A URL's password, its user name where that is a token, and the value of a query parameter such as `token`.
_URL_SECRET = re.compile(
    r"(://[^\s/:@]*:|://(?=[^\s/:@]{20,}@))\S+(?=@)|([?&][\w-]*(?:password|pwd|secret|token|key|sig\w*)=)[^\s&]+", re.I
)
_OUT_OF_MEMORY = re.compile("can't allocate|out of memory|OutOfMemoryError|bad_alloc|STATUS_ALLOC_FAILED")


class DetfitError(Exception):
    """A failure that its message explains in full, so the command line shows no traceback."""

    exit_code = 1

    def __init__(self, *args: object) -> None:
        super().__init__(*(without_secrets(arg) if isinstance(arg, str) else arg for arg in args))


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


def without_secrets(text: str) -> str:
    return _URL_SECRET.sub(r"\1\2***", text) if "://" in text else text


def is_out_of_memory(error: BaseException) -> bool:
    """By its words: torch has a class for it only on a GPU, and its libraries have none."""
    is_native = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(repr(error))
    return isinstance(error, MemoryError) or bool(is_native)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]
