"""Noticing a hang and naming its cause, without using a collective.

Heartbeats go through a TCP store. Ranks that wait in a collective have entered more collectives than the rank that
they wait for, which tells the culprit from its victims. Python stacks cannot: on NCCL the host blocks somewhere later.
"""

import textwrap
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
import torch.distributed as dist

from detfit.distributed.activity import activity
from detfit.distributed.heartbeat import INTERVAL_SECONDS, Beat, Pulse

_START_UP_SECONDS = 120  # for a rank's first beat, which follows its imports
_LONGEST_TICK_SECONDS = 2.0
_SILENT_SECONDS = 2.0


@dataclass
class RankView:
    """A rank as the judge sees it. Only the judge's clock is used, so clocks on other nodes may be wrong."""

    beat: Beat | None = None
    silent_seconds: float = 0.0
    stalled_seconds: float = 0.0

    def update(self, beat: Beat | None, seconds: float) -> None:
        old = self.beat
        self.silent_seconds = 0.0 if beat and (not old or beat.count != old.count) else self.silent_seconds + seconds
        self.stalled_seconds = (
            0.0 if beat and (not old or beat.progress != old.progress) else self.stalled_seconds + seconds
        )
        self.beat = beat or old


def observe(views: Sequence[RankView], beats: Sequence[Beat | None], seconds: float) -> None:
    """Waiting for a slower rank is no stall. Otherwise that rank's overtaking would put the blame on a waiter."""
    for view, beat in zip(views, beats, strict=True):
        view.update(beat, seconds)
    behind = _behind(views)
    for rank, view in enumerate(views):
        if rank not in behind:
            view.stalled_seconds = 0.0


def diagnose(views: Sequence[RankView], limit: float) -> str | None:
    """The account of a hang, or None while the job is healthy."""
    unborn = [rank for rank, view in enumerate(views) if view.beat is None]
    if unborn:
        overdue = views[unborn[0]].silent_seconds > max(limit, _START_UP_SECONDS)
        return _account(views, unborn, "never started", limit) if overdue else None
    behind = _behind(views)
    if max(view.silent_seconds for view in views) <= limit and min(views[r].stalled_seconds for r in behind) <= limit:
        return None
    if silent := [rank for rank, view in enumerate(views) if view.silent_seconds > min(_SILENT_SECONDS, limit / 2)]:
        return _account(views, silent, "is silent: frozen, or cut off", limit)
    if len(behind) == len(views) > 1:
        return _account(views, [], "", limit)
    return _account(views, behind, "is stuck", limit)


def _behind(views: Sequence[RankView]) -> list[int]:
    """Of the ranks that have started, those that have entered the fewest collectives."""
    counts = {rank: view.beat.collectives for rank, view in enumerate(views) if view.beat}
    fewest = min(counts.values(), default=0)
    return [rank for rank, count in counts.items() if count == fewest]


def _account(views: Sequence[RankView], culprits: list[int], fault: str, limit: float) -> str:
    lines = [f"The job hangs: no progress for guards.hang_seconds={limit:g}."]
    if not culprits:
        lines.append("All ranks have entered the same number of collectives, so none is to blame. Each is shown.")
    for rank in culprits or range(len(views)):
        beat = views[rank].beat
        where = f" (phase: {beat.phase}; step {beat.step}; pid {beat.pid} on {beat.host})" if beat else ""
        lines.append(f"Rank {rank} {fault}".rstrip() + where)
        if beat and beat.stack:
            lines.append(textwrap.indent(beat.stack.rstrip(), "  "))
    lines.append("If this is slow work and no hang, raise guards.hang_seconds. A run goes on with resume=RUN_DIR.")
    return "\n".join(lines)


class Watchdog:
    """Beats for `rank`, if given, and calls `on_hang` once with the account of a hang, if given.

    One thread talks to the store and another keeps time, because the first blocks when the store's host freezes.
    """

    def __init__(
        self, store: dist.Store, ranks: int, limit: float, rank: int | None, on_hang: Callable[[str], None] | None
    ) -> None:
        self.limit = limit
        self.views = [RankView() for _ in range(ranks)]
        self._store, self._rank, self._on_hang = store, rank, on_hang
        self._keys = [f"beat/{number}" for number in range(ranks)]
        self._beats: list[Beat | None] = [None] * ranks
        self._last_exchange = time.monotonic()
        self._done = threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._exchange, self._judge)]

    def __enter__(self) -> "Watchdog":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _exchange(self) -> None:
        pulse = Pulse()
        try:
            for key in self._keys:
                self._store.compare_set(key, "", "null")  # so that reading never waits for a rank
            while not self._done.is_set():
                if self._rank is not None:
                    self._store.set(self._keys[self._rank], msgspec.json.encode(pulse.beat()).decode())
                self._beats = [msgspec.json.decode(raw, type=Beat | None) for raw in self._store.multi_get(self._keys)]
                self._last_exchange = time.monotonic()
                # Passing a signal on lets ranks that got none abandon a validation too.
                if self._rank is not None and (signals := [b.stop_signal for b in self._beats if b and b.stop_signal]):
                    activity.stop_signal = activity.stop_signal or signals[0]
                self._done.wait(INTERVAL_SECONDS)
        except dist.DistError:
            return  # the store is gone, which the judge notices

    def _judge(self) -> None:
        last = time.monotonic()
        while self._on_hang and not self._done.wait(INTERVAL_SECONDS):
            # A long gap means that this process was suspended too, as by Ctrl-Z, and does not count.
            seconds, last = min(time.monotonic() - last, _LONGEST_TICK_SECONDS), time.monotonic()
            observe(self.views, self._beats, seconds)
            if account := diagnose(self.views, self.limit):
                if last - self._last_exchange > self.limit / 2:
                    account = _account(
                        self.views, [0], "is silent, or its node is: its store does not answer", self.limit
                    )
                self._on_hang(account)
                return
