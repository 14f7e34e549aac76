"""A rank's heartbeat: what it publishes about itself, from a thread that goes on when the main one is stuck."""

import os
import socket
import sys
import threading
import time
import traceback
from types import FrameType

import msgspec
import psutil
import torch

from detfit.distributed.activity import Activity

INTERVAL_SECONDS = 0.25
_STACK_AFTER_SECONDS = 0.5
_STACK_FRAMES = 14
_BUSY_WINDOW_SECONDS = 0.5
_BUSY_CPU_SHARE = 0.1
_BUSY_BYTES_PER_SECOND = 20_000


class Heartbeat(msgspec.Struct):
    count: int
    progress: int
    collectives: int
    step: int
    phase: str
    stack: str
    host: str
    pid: int
    created: float  # with the pid, identifies the process


class HeartbeatSource:
    def __init__(self, activity: Activity) -> None:
        self.activity, self._process = activity, psutil.Process()
        self._count = self._busy_windows = 0
        self._seen = (-1, time.monotonic())
        self._usage = self._measure()
        self._position: tuple[FrameType, int] | None = None

    def next(self) -> Heartbeat:
        self._count += 1
        now, activity = time.monotonic(), self.activity
        if now - self._usage[0] >= _BUSY_WINDOW_SECONDS:
            before, self._usage = self._usage, self._measure()
            seconds, cpu, written = (new - old for new, old in zip(self._usage, before, strict=True))
            computes = not self._may_wait_for_gpu() and activity.long_call and cpu > _BUSY_CPU_SHARE * seconds
            writes = (activity.long_call or activity.writing) and written > _BUSY_BYTES_PER_SECOND * seconds
            self._busy_windows += computes or writes
        progress = activity.progress + self._busy_windows
        if progress != self._seen[0]:
            self._seen = (progress, now)
        return Heartbeat(
            count=self._count,
            progress=progress,
            collectives=activity.collectives,
            step=activity.step,
            phase=activity.phase,
            stack=_main_stack() if now - self._seen[1] > _STACK_AFTER_SECONDS else "",
            host=socket.gethostname(),
            pid=os.getpid(),
            created=self._process.create_time(),
        )

    def _may_wait_for_gpu(self) -> bool:
        """CUDA waits by spinning. So CPU use means nothing while the main thread stays within one native call."""
        frame = _main_frame() if self.activity.long_call and torch.cuda.is_initialized() else None
        before, self._position = self._position, frame and (frame, frame.f_lasti)
        return frame is not None and before == self._position

    def _measure(self) -> tuple[float, float, float]:
        """The time, and the CPU seconds and bytes written that are not this thread's own doing."""
        counters = self._process.io_counters() if sys.platform == "linux" else None
        return time.monotonic(), time.process_time() - time.thread_time(), getattr(counters, "write_bytes", 0)


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _main_stack() -> str:
    frame = _main_frame()
    return "".join(traceback.format_stack(frame, limit=_STACK_FRAMES)) if frame else ""
