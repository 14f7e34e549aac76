"""What a rank is doing. Its main thread writes this, and the watchdog's threads read it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

WAITING, FINISHED = "waiting for other ranks", "finished"  # two phases that the watchdog knows


class Activity:
    def __init__(self, shared: Any = None) -> None:
        """`shared` is a byte array in shared memory. It gets the step and the phase, and so outlives a killed rank."""
        self._shared = shared
        self.phase = "set-up"
        self.step = 0
        self.progress = 0  # goes up whenever something gets done
        self.collectives = 0  # entered so far; the rank with the fewest is the one that the others wait for
        self.long_call = self.writing = False
        self.stop_signal = 0
        self.seconds: dict[str, float] = defaultdict(float)  # by phase
        self._since = time.perf_counter()

    def enter(self, phase: str, long_call: bool = False, writing: bool = False) -> None:
        """Note progress.

        In a `long_call`, which cannot do so itself, using the CPU or writing counts as progress. While `writing`, only
        the latter does: that is for tensors that come from a GPU, for which the CPU waits busily.
        """
        now = time.perf_counter()
        self.seconds[self.phase] += now - self._since
        self.phase, self.long_call, self.writing, self._since = phase, long_call, writing, now
        self.progress += 1
        if self._shared is not None:
            self._shared.value = f"{self.step} {phase}".encode()[: len(self._shared)]

    @contextmanager
    def during(self, phase: str, long_call: bool = False, writing: bool = False) -> Iterator[None]:
        before = self.phase, self.long_call, self.writing
        self.enter(phase, long_call, writing)
        yield
        self.enter(*before)
