"""Noticing a hang and naming its cause, without using a collective.

Heartbeats go through a TCP store. Ranks that wait in a collective have entered more collectives than the rank that
they wait for, which tells the stuck rank from the others. Python stacks cannot: on NCCL the host blocks only later.
"""

import textwrap
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec
import torch.distributed as dist

from detfit.distributed.activity import FINISHED, WAITING, Activity
from detfit.distributed.heartbeat import INTERVAL_SECONDS, Heartbeat, HeartbeatSource

_START_UP_SECONDS = 120  # for a rank's first heartbeat, which follows its imports
_LONGEST_TICK_SECONDS = 2.0
_SILENT_SECONDS = 2.0


@dataclass
class RankStatus:
    """A rank as its observer sees it. Only the observer's clock is used, so clocks on other nodes may be wrong."""

    beat: Heartbeat | None = None
    silent_seconds: float = 0.0
    stalled_seconds: float = 0.0


class Hang(msgspec.Struct):
    message: str
    culprits: list[Heartbeat]


def observe(statuses: Sequence[RankStatus], beats: Sequence[Heartbeat | None], seconds: float) -> None:
    """Waiting for a slower rank does not count, or the waiter would be blamed when that rank overtakes it."""
    for status, beat in zip(statuses, beats, strict=True):
        old, status.beat = status.beat, beat or status.beat
        status.silent_seconds += seconds
        status.stalled_seconds += seconds
        if beat and (not old or beat.count != old.count):
            status.silent_seconds = 0.0
        if beat and (not old or beat.progress != old.progress):
            status.stalled_seconds = 0.0
    for rank in set(range(len(statuses))).difference(_behind(statuses)):
        statuses[rank].stalled_seconds = 0.0


def diagnose(statuses: Sequence[RankStatus], limit: float) -> Hang | None:
    if absent := [rank for rank, status in enumerate(statuses) if status.beat is None]:
        overdue = statuses[absent[0]].silent_seconds > max(limit, _START_UP_SECONDS)
        return _hang(statuses, absent, "never started") if overdue else None
    behind = _behind(statuses)
    if max(s.silent_seconds for s in statuses) <= limit and min(statuses[r].stalled_seconds for r in behind) <= limit:
        return None
    if silent := [rank for rank, s in enumerate(statuses) if s.silent_seconds > min(_SILENT_SECONDS, limit / 2)]:
        return _hang(statuses, silent, "is silent: frozen, or cut off")
    if len(behind) == len(statuses) > 1:
        return _hang(statuses, [], "")
    return _hang(statuses, behind, "is stuck")


def is_anyone_waiting(statuses: Sequence[RankStatus]) -> bool:
    """Whether a rank that has work left is held up by another."""
    phases, behind = [status.beat and status.beat.phase for status in statuses], _behind(statuses)
    is_ahead = any(rank not in behind and phase != FINISHED for rank, phase in enumerate(phases))
    return is_ahead or all(phase == WAITING for phase in phases)


def _behind(statuses: Sequence[RankStatus]) -> list[int]:
    """Of the ranks that have started, those that have entered the fewest collectives."""
    counts = {rank: status.beat.collectives for rank, status in enumerate(statuses) if status.beat}
    fewest = min(counts.values(), default=0)
    return [rank for rank, count in counts.items() if count == fewest]


def _hang(statuses: Sequence[RankStatus], culprits: list[int], fault: str) -> Hang:
    tie = "All ranks have entered the same number of collectives, so none is to blame. Each is shown."
    lines = [] if culprits else [tie]
    for rank in culprits or range(len(statuses)):
        beat = statuses[rank].beat
        where = f" (phase: {beat.phase}; step {beat.step}; pid {beat.pid} on {beat.host})" if beat else ""
        lines.append(f"Rank {rank} {fault}".rstrip() + where)
        if beat and beat.stack:
            lines.append(textwrap.indent(beat.stack.rstrip(), "  "))
    return Hang("\n".join(lines), [beat for rank in culprits if (beat := statuses[rank].beat)])


class Watchdog:
    """Sends the heartbeats of `rank`, if given, and calls `on_hang` once for a hang, if given.

    One process reads all heartbeats, so the traffic grows in line with the ranks: the launcher, or else rank 0. Any
    other rank with an `on_hang` reads what that one found, and rank 0's heartbeat in case it is rank 0 that freezes.
    One thread talks to the store and another keeps time, because the first blocks when the store's host freezes.
    """

    def __init__(
        self,
        store: dist.Store,
        ranks: int,
        limit: float,
        on_hang: Callable[[Hang], None] | None,
        rank: int | None = None,
        activity: Activity | None = None,
        setting: str = "guards.hang_seconds",
        waits_only: bool = False,
    ) -> None:
        self._waits_only = waits_only  # as with torch's timeout, time counts only while one rank waits for another
        self.setting = setting  # what the user knows `limit` as
        self.limit, self._store, self._on_hang, self._rank, self._activity = limit, store, on_hang, rank, activity
        self._beats: list[Heartbeat | None] = [None] * (0 if on_hang is None else 1 if rank else ranks)
        self._hang: Hang | None = None
        self._last_exchange = time.monotonic()
        self._done = threading.Event()
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._exchange, self._keep_time)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def _exchange(self) -> None:
        keys = ["signal", "hang", *(f"beat/{rank}" for rank in range(len(self._beats)))]
        activity, source = self._activity, self._activity and HeartbeatSource(self._activity)
        with suppress(RuntimeError):  # the store is gone, which the other thread notices
            for key in keys:
                self._store.compare_set(key, "", "null")  # so that reading never waits for a rank
            while not self._done.is_set():
                news = {"signal": activity and activity.stop_signal, "hang": self._hang}
                for key, value in (news | {f"beat/{self._rank}": source and source.next()}).items():
                    if value:
                        self._store.set(key, msgspec.json.encode(value).decode())
                signal, hang, *beats = self._store.multi_get(keys)
                self._beats = [msgspec.json.decode(beat, type=Heartbeat | None) for beat in beats]
                self._hang = msgspec.json.decode(hang, type=Hang | None) or self._hang
                self._last_exchange = time.monotonic()
                if activity and (number := msgspec.json.decode(signal)):  # so that every rank abandons a validation
                    activity.stop_signal = activity.stop_signal or number
                self._done.wait(INTERVAL_SECONDS)

    def _keep_time(self) -> None:
        statuses, last = [RankStatus() for _ in self._beats], time.monotonic()
        while self._on_hang and not self._done.wait(INTERVAL_SECONDS):
            # A long gap means that this process was suspended too, as by Ctrl-Z, and does not count.
            seconds, last = min(time.monotonic() - last, _LONGEST_TICK_SECONDS), time.monotonic()
            observe(statuses, self._beats, seconds)
            # Seen alone, from another rank, rank 0 looks stalled whenever it waits.
            if self._rank or (self._waits_only and not is_anyone_waiting(statuses)):
                for status in statuses:
                    status.stalled_seconds = 0.0
            if not self._hang and (hang := diagnose(statuses, self.limit)):
                if last - self._last_exchange > self.limit / 2:
                    hang = _hang(statuses, [0], "is silent, or its node is: its store does not answer")
                advice = f"If this is slow work and no hang, raise {self.setting}. The last checkpoint can be resumed."
                hang.message = (
                    f"The job hangs: no progress for {self.setting}={self.limit:g}.\n{hang.message}\n{advice}"
                )
                self._hang = hang
                if self._rank is not None:
                    time.sleep(3 * INTERVAL_SECONDS)  # for the other ranks to read it
            if self._hang:
                self._on_hang(self._hang)
                return
