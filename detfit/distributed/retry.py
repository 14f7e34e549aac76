"""Waiting for a disk that is away or full."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from detfit.distributed.activity import Activity
from detfit.errors import OutageError
from detfit.messages import warn_from_any_rank

T = TypeVar("T")
_PAUSE_SECONDS = 0.25


@dataclass(frozen=True)
class RetryPolicy:
    seconds: float
    activity: Activity

    def call(self, attempt: Callable[[], T]) -> T:
        """Repeat it while it raises `OutageError`, until the time is up or a signal comes. This is no hang."""
        deadline, tries = time.monotonic() + self.seconds, count()
        while True:
            try:
                return attempt()
            except OutageError as error:
                if self.activity.stop_signal or time.monotonic() >= deadline:
                    raise
                if not next(tries):
                    what = str(error).partition(". ")[0]
                    warn_from_any_rank(f"{what}. Waiting up to {self.seconds:g} s (guards.outage_seconds).")
            with self.activity.during("waiting for a disk"):
                time.sleep(_PAUSE_SECONDS)
