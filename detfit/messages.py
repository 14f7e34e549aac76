"""What a command tells its user while it runs."""

import logging
import math
import os
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NoReturn, TextIO

from tqdm import tqdm

from detfit.redaction import redact

_SECONDS_BETWEEN_LINES_IN_A_LOG = 30


class _AboveProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


logger = logging.getLogger("detfit")
logger.addHandler(_AboveProgressBar())
logger.setLevel(logging.INFO)
logger.propagate = False


def warn_from_any_rank(message: str) -> None:
    """Ranks other than 0 show no ordinary warning, since most would be the same on all."""
    logger.error(message)


class _Forgiving:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def outlive_the_reader() -> None:
    """Drop what cannot be printed, as after `| head` or a lost terminal. For a process that is detfit's own."""
    sys.stdout, sys.stderr = _Forgiving(sys.stdout), _Forgiving(sys.stderr)


def exit_now(code: int) -> NoReturn:
    """An ordinary exit would wait for loader workers and half-finished collectives."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


class _WholeLines:
    """Stands in for a stderr that is no terminal, where a bar cannot be drawn over itself."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(description: str, total: int, unit: str, initial: int = 0, shown: bool = True) -> tqdm:
    """In a log, this is a plain line now and then."""
    seconds = _SECONDS_BETWEEN_LINES_IN_A_LOG
    in_a_log = {"file": _WholeLines(), "ncols": 0, "mininterval": seconds, "delay": seconds}
    return tqdm(
        desc=description, total=total, initial=initial, unit=unit, disable=not shown, maxinterval=math.inf,
        smoothing=0.05, **{"mininterval": 0.2, "dynamic_ncols": True} if sys.stderr.isatty() else in_a_log,
    )  # fmt: skip


def printable(text: str) -> str:
    """Hide secrets, and escape control characters so that a class or file name cannot drive the terminal."""
    if (text := redact(text)).isprintable():  # far quicker for long text, such as the report's pictures
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def listing(items: Iterable[object], most: int = 8) -> str:
    """`a, b, c and 4 more`."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str) -> str:
    """`1 rank`, `2 ranks`."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def command_line(*arguments: str) -> str:
    """A detfit command that can be pasted into a shell, whatever its paths contain."""
    return shlex.join(["python", "-m", "detfit", *arguments])
