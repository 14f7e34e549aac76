"""Work that a run must never wait for or die of, such as calls to a logger's server."""

import threading
import time
from collections import deque
from collections.abc import Callable

import tenacity

from detfit.distributed.activity import Activity
from detfit.errors import UserError, first_line
from detfit.messages import logger

_PAUSES = tenacity.wait_exponential(multiplier=0.25, max=5)  # in seconds
_SLOW_CALL_SECONDS = 30
_SECONDS_AFTER_A_SIGNAL = 8  # schedulers kill a job some 30 s after they have signalled it


class Background:
    """Makes calls in order, on a thread of its own. One that fails is repeated until it works."""

    def __init__(self, name: str) -> None:
        self._name, self._progress_at = name, 0.0
        self._failure: BaseException | None = None
        self._calls: deque[Callable[[], object]] = deque()
        self._added = threading.Semaphore(0)
        self._closed = threading.Event()
        threading.Thread(target=self._work, name=name, daemon=True).start()

    @property
    def cause(self) -> str:
        """Why calls are not getting done."""
        if (failure := self._failure) is None:
            return "it does not answer"
        return str(failure) if isinstance(failure, UserError) else first_line(failure.__cause__ or failure)

    def add(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        self._added.release()

    def note_progress(self) -> None:
        """For a long call to show that it is not stuck."""
        self._progress_at = time.monotonic()

    def wait(self, outage_seconds: float, activity: Activity) -> bool:
        """Whether all calls got done. It waits for as long as they make progress."""
        self.note_progress()
        while self._calls and time.monotonic() - self._progress_at < self._time_limit(outage_seconds, activity):
            with activity.during("saving"):
                time.sleep(0.01)
        return not self._calls

    def close(self) -> None:
        """Try nothing again. The process may be the user's, and live on."""
        self._closed.set()
        self._added.release()

    def _time_limit(self, outage_seconds: float, activity: Activity) -> float:
        if isinstance(self._failure, UserError):  # a refusal does not pass
            return 0
        if activity.stop_signal:
            return 0 if self._failure else _SECONDS_AFTER_A_SIGNAL
        return outage_seconds if self._failure else max(outage_seconds, _SLOW_CALL_SECONDS)

    def _work(self) -> None:
        while self._added.acquire():
            for attempt in tenacity.Retrying(wait=_PAUSES, sleep=self._pause, after=self._note_failure):
                if self._closed.is_set():
                    return
                with attempt:
                    self._calls[0]()
            if self._failure:
                logger.info(f"{self._name} works again.")
            self._failure = None
            self.note_progress()
            self._calls.popleft()

    def _pause(self, seconds: float) -> None:
        self._closed.wait(seconds)

    def _note_failure(self, state: tenacity.RetryCallState) -> None:
        earlier, self._failure = self._failure, state.outcome.exception() if state.outcome else None
        if type(self._failure) is not type(earlier):
            logger.warning(f"{self._name} fails: {self.cause.rstrip('.')}. Training goes on, and it is tried again.")
