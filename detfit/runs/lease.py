"""The lease that keeps a second live job out of a mirror. Object stores have no locks.

A job keeps a small file of its own in the mirror, and rewrites it every few seconds. A job on another machine
watches that file, so no clocks are compared: if it changes, its holder is alive.
"""

import os
import random
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import psutil

from detfit.errors import OutageError, UserError
from detfit.messages import logger
from detfit.runs.store import Store, stoppable

LEASE_PREFIX = ".lease-"
RENEW_SECONDS = 10.0
_EXPIRY_SECONDS = 45.0
_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 3.0
_MOST_TRIES = 10


def _process_space() -> str:
    """Equal for two processes whose pids mean the same: on one boot of one machine, and in one container."""
    with suppress(OSError):
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Lease:
    """One job's, made by the process that lives as long as the job does."""

    run_id: str
    name: str = field(default_factory=lambda: f"{LEASE_PREFIX}{uuid.uuid4().hex}")
    host: str = field(default_factory=socket.gethostname)
    process_space: str = field(default_factory=_process_space)
    pid: int = field(default_factory=os.getpid)
    started: float = field(default_factory=lambda: psutil.Process().create_time())
    renewed: float = 0.0

    def acquire(self, store: Store) -> bool:
        """False if it was held already. Of two jobs that come at the same moment, both step back and try again."""
        for _ in range(_MOST_TRIES):
            if self.name in (names := _leases_in(store)):
                return False
            for name in names:
                _outlive(store, name)
            self._write(store)
            if _leases_in(store) == [self.name]:
                return True
            store.remove(self.name)
            time.sleep(random.uniform(0, _POLL_SECONDS))
        raise OutageError(f"{store.url} does not list the files that are written to it. Choose another save.mirror.")

    def renew(self, store: Store) -> None:
        """A lease that is gone stays so: it has expired and was taken, or this is another disk by now."""
        if store.read(self.name) is not None:
            self._write(store)

    def release(self, store: Store) -> None:
        with suppress(OutageError, UserError):  # it expires, or was never taken
            store.remove(self.name, _RELEASE_SECONDS)

    def _write(self, store: Store) -> None:
        store.write(self.name, msgspec.json.encode(replace(self, renewed=time.time())))


def _leases_in(store: Store) -> list[str]:
    return [name for name in store.names() if name.startswith(LEASE_PREFIX)]


def _outlive(store: Store, name: str) -> None:
    """Return once another job's lease is gone, and refuse if that job is alive."""
    if (content := store.read(name)) is None:
        return
    other = None
    with suppress(msgspec.DecodeError):  # it is being written, or a kill cut it short
        other = msgspec.json.decode(content, type=Lease)
    if other is not None and other.process_space == _process_space() and other.pid != os.getpid():
        is_alive = _is_running(other)
    else:
        is_alive = _is_renewed(store, name, content)
    if is_alive:
        holder = f"run {other.run_id}, pid {other.pid} on {other.host}" if other else "another run"
        raise UserError(f"The mirror {store.url} is in use by {holder}. Stop that job, or choose another save.mirror.")
    store.remove(name)


def _is_running(lease: Lease) -> bool:
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(lease.pid)
        return abs(process.create_time() - lease.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_renewed(store: Store, name: str, content: bytes) -> bool:
    logger.info(f"Another job has been writing to {store.url}. Watching up to {_EXPIRY_SECONDS:g} s if it is alive.")
    deadline = time.monotonic() + _EXPIRY_SECONDS
    with stoppable():
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if (now := store.read(name)) != content:
                return now is not None
    return False
