"""Calling the logger from another thread, so that a server that is down holds nothing up."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger

from detfit.distributed.activity import Activity
from detfit.runs.background import Background
from detfit.runs.records import Record, metrics_from
from detfit.training.tracking.loggers import save_logger

UNSENT = ".unsent"  # the first step whose row the logger may lack
_SECONDS_TO_CLOSE = 120


class LoggerFeed:
    """On rank 0. It redirects the logger's own methods, so Lightning and callbacks still have the real logger."""

    def __init__(self, logger: Logger, run_dir: Path, first_step: int, activity: Activity) -> None:
        self._logger, self._note, self._activity = logger, run_dir / UNSENT, activity
        self._background = Background("The logger")
        self._log, self._finalize, self._given_up = logger.log_metrics, logger.finalize, False
        self._unsent: deque[int] = deque()
        threading.excepthook = partial(_unless_from_tensorboard, threading.excepthook)
        vars(logger).update({name: partial(self._later, getattr(logger, name)) for name in ("log_metrics", "save")})
        vars(logger).update(finalize=self._close)

        # TensorBoard hides what it had from the first step on.
        since = [first_step] if isinstance(logger, TensorBoardLogger) else []
        with suppress(OSError, ValueError):
            since.append(int(self._note.read_text()))
        if since:
            self.send(metrics_from(run_dir, min(since)))

    def send(self, rows: list[Record]) -> None:
        for row in rows:
            self._unsent.append(row["step"])
            self._background.add(partial(self._deliver, row))

    def save(self) -> None:
        self._later(save_logger, self._logger)
        self._note_unsent()

    def finish(self, outage_seconds: float = 0) -> str | None:
        """Returns what the logger lacks, if anything."""
        self._given_up = self._given_up or not self._background.wait(outage_seconds, self._activity)
        self._note_unsent()
        if not self._given_up:
            return None
        self._background.close()
        return f"The logger lacks the last rows: {self._background.cause.rstrip('.')}."

    def _later(self, call: Callable[..., object], *arguments: Any, **options: Any) -> None:
        self._background.add(partial(call, *arguments, **options))

    def _deliver(self, row: Record) -> None:
        self._log({key: value for key, value in row.items() if key != "step"}, row["step"])
        self._unsent.popleft()

    def _note_unsent(self) -> None:
        with suppress(OSError):
            try:
                self._note.write_text(str(self._unsent[0]))
            except IndexError:
                self._note.unlink()

    def _close(self, status: str) -> None:
        self.finish()
        if not self._given_up:
            self._later(self._finalize, status)
            self._background.wait(_SECONDS_TO_CLOSE, self._activity)


def _unless_from_tensorboard(report: Callable[[Any], object], failure: threading.ExceptHookArgs) -> None:
    """Its writer's thread dies of a full disk with a traceback. The next call raises that too, and gets a warning."""
    if not type(failure.thread).__module__.startswith("tensorboard."):
        report(failure)
