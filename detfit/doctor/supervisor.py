"""Running each trial in a fresh process, so that a crash or a hang ends only that trial.

The process that the user or a launcher started is never a rank, and never touches a GPU, so it can fork. Its child
runs the trial as a command would. Under torchrun or SLURM every process forks one, and rank 0's leads: it sends each
trial to the others through the launcher's store, which works even where no collective does.
"""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from detfit.distributed import signals
from detfit.distributed.external import meet
from detfit.distributed.topology import Topology
from detfit.errors import DetfitError, first_line
from detfit.messages import exit_now

_GRACE_SECONDS = 10


@dataclass(frozen=True)
class Trial:
    work: Callable[[Topology], Any]
    env: dict[str, str]
    seconds: float  # after which it is killed


@dataclass(frozen=True)
class Outcome:
    """Of one child. A failure is at the end of the output, after `error: `."""

    succeeded: bool
    output: str
    value: Any = None


class Supervisor:
    def __init__(self, topology: Topology, wait_seconds: float) -> None:
        """The launcher's processes wait `wait_seconds` for each other: at the start, and between two trials."""
        self._topology, self._wait_seconds, self._orders = topology, wait_seconds, count()
        self._store: dist.Store | None = None
        self.rank, self._processes = 0, 1
        if launcher := topology.launcher:
            by_node = launcher.one_per_node
            self.rank, self._processes = (launcher.node, topology.nodes) if by_node else (launcher.rank, topology.ranks)
            self._store, _ = meet(replace(launcher, rank=self.rank), self._processes, wait_seconds)
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork

    def run(self, trial: Trial, topology: Topology) -> list[Outcome]:
        """Runs the trial in a child for each of the launcher's processes, or in one child if `topology` has none."""
        everywhere = topology.launcher is not None
        number = self._send((trial, everywhere))  # the others hear of every trial, so they know how long to wait
        deadline, own = time.monotonic() + trial.seconds + _GRACE_SECONDS, self._in_child(trial, topology)
        return [own, *self._answers(number, deadline)] if everywhere else [own]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """When this ends, the other processes end with the same exit code."""
        code = 0
        try:
            yield
        except BaseException as error:
            code = getattr(error, "exit_code", 1)
            raise
        finally:  # the store may end with this process, so the others have to read first
            self._answers(self._send(code), time.monotonic() + _GRACE_SECONDS)

    def follow(self) -> int:
        """Take part in rank 0's trials, and return its exit code."""
        store, longest = self._store, 0.0
        assert store is not None
        while True:
            number = next(self._orders)
            try:
                store.wait([f"order/{number}"], timedelta(seconds=longest + self._wait_seconds))
                order = pickle.loads(store.get(f"order/{number}"))
                if isinstance(order, int):
                    _put(store, f"answer/{number}/{self.rank}", None)
                    return order
                trial, everywhere = order
                longest = trial.seconds + _GRACE_SECONDS
                if everywhere:
                    _put(store, f"answer/{number}/{self.rank}", self._in_child(trial, self._topology))
            except dist.DistError as error:
                raise DetfitError(f"Rank {self.rank} lost rank 0: {first_line(error)}. See its output.") from None

    def _send(self, order: tuple[Trial, bool] | int) -> int:
        number = next(self._orders)
        if self._store is not None:
            _put(self._store, f"order/{number}", order)
        return number

    def _answers(self, number: int, deadline: float) -> list[Outcome]:
        if (store := self._store) is None:
            return []
        keys = {rank: f"answer/{number}/{rank}" for rank in range(1, self._processes)}
        while not store.check(list(keys.values())) and time.monotonic() < deadline:
            time.sleep(0.05)
        silent = "error: Rank {} does not answer. Its process or its node has died or frozen."
        return [
            pickle.loads(store.get(key)) if store.check([key]) else Outcome(False, silent.format(rank))
            for rank, key in keys.items()
        ]

    def _in_child(self, trial: Trial, topology: Topology) -> Outcome:
        processes: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        with tempfile.TemporaryDirectory() as folder:
            (log := Path(folder, "trial.log")).touch()
            arguments = (signals.Parent(), _child_main, trial, topology, log, self._threads)
            child = processes.Process(target=signals.run_as_child, args=arguments)
            child.start()
            child.join(trial.seconds)
            code = child.exitcode
            child.kill()  # whatever it has started dies with it
            child.join(_GRACE_SECONDS)
            return _outcome(code, log)


def _put(store: dist.Store, key: str, value: object) -> None:
    store.set(key, pickle.dumps(value))  # type: ignore[arg-type]  # it takes bytes too


def _outcome(code: int | None, log: Path) -> Outcome:
    output = log.read_text("utf-8", errors="replace")
    if code == 0:
        return Outcome(True, output, pickle.loads(log.with_suffix(".pickle").read_bytes()))
    if code is None:
        output += "\nerror: The trial ran out of time, and was killed. If it was only slow, raise guards.hang_seconds."
    elif "\nerror: " not in f"\n{output}":
        output += f"\nerror: The trial's process ended with code {code}, and did not say why."
    return Outcome(False, output)


def _child_main(trial: Trial, topology: Topology, log: Path, threads: int) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # As with torchrun's agent, the store is already there, and rank 0 must not open another on its port.
    os.environ.update(trial.env, TORCHELASTIC_USE_AGENT_STORE="True")
    torch.set_num_threads(threads)
    code = 0
    try:
        log.with_suffix(".pickle").write_bytes(pickle.dumps(trial.work(topology)))
    except Exception as error:
        message = error if isinstance(error, DetfitError) else traceback.format_exc()
        os.write(descriptor, f"\nerror: {message}\n".encode(errors="replace"))
        code = 1
    exit_now(code)
