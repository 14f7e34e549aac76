"""Work that a run must never wait for or die of, such as calls to a logger's server."""

import threading
import time
from collections import deque
from collections.abc import Callable

from detfit.distributed.activity import Activity
from detfit.errors import first_line
from detfit.messages import logger

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 5


class Background:
    """Makes calls in order, on a thread of its own. One that fails is repeated until it works."""

    def __init__(self, name: str) -> None:
        self._name, self._failing, self._done = name, False, 0
        self._calls: deque[Callable[[], object]] = deque()
        self._added = threading.Semaphore(0)
        threading.Thread(target=self._work, name=name, daemon=True).start()

    def add(self, call: Callable[[], object]) -> None:
        self._calls.append(call)
        self._added.release()

    def wait(self, seconds: float, activity: Activity) -> bool:
        """Whether all calls got done. Gives up after `seconds` without one, and after a signal at the first failure."""
        done, since = self._done, time.monotonic()
        while self._calls and time.monotonic() - since < seconds and not (self._failing and activity.stop_signal):
            with activity.during("saving"):
                time.sleep(0.01)
            if self._done > done:
                done, since = self._done, time.monotonic()
        return not self._calls

    def _work(self) -> None:
        while self._added.acquire():
            pause = _FIRST_PAUSE_SECONDS
            while not self._succeeds(self._calls[0]):
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._calls.popleft()
            self._done += 1

    def _succeeds(self, call: Callable[[], object]) -> bool:
        try:
            call()
        except Exception as error:
            if not self._failing:
                cause = first_line(error.__cause__ or error).rstrip(".")
                logger.warning(f"{self._name} fails: {cause}. Training goes on, and it is tried again.")
            self._failing = True
            return False
        if self._failing:
            logger.info(f"{self._name} works again.")
        self._failing = False
        return True
