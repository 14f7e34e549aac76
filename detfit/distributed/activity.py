"""What this process is doing. The main thread writes it, and the watchdog's threads read it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

WAITING = "waiting for other ranks"


class Activity:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.phase = "set-up"
        self.step = 0
        self.progress = 0  # goes up whenever something gets done
        self.collectives = 0  # entered so far; the rank with the fewest is the one that the others wait for
        self.patient = False
        self.stop_signal = 0
        self.seconds: dict[str, float] = defaultdict(float)  # by phase
        self._since = time.perf_counter()

    def enter(self, phase: str, patient: bool = False) -> None:
        """Note progress. A `patient` phase is one long call, in which using the CPU or writing counts as progress."""
        now = time.perf_counter()
        self.seconds[self.phase] += now - self._since
        self.phase, self.patient, self._since = phase, patient, now
        self.progress += 1

    @contextmanager
    def during(self, phase: str, patient: bool = False) -> Iterator[None]:
        before = self.phase, self.patient
        self.enter(phase, patient)
        yield
        self.enter(*before)

    @contextmanager
    def collective(self, phase: str = WAITING) -> Iterator[None]:
        """Wraps a collective together with the host read after it: NCCL returns at once and blocks only there."""
        self.collectives += 1
        with self.during(phase):
            yield


activity = Activity()
