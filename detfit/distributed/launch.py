"""Starting the ranks on this machine and supervising them.

The launcher has prepared the job once, and hands every rank that same job. Lightning's own launcher would run the
command line again in each rank, where it can resolve differently.
"""

import multiprocessing
import os
import pickle
import signal
import socket
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from detfit.config.targets import GIVEN
from detfit.distributed import signals
from detfit.distributed.activity import Activity
from detfit.distributed.collectives import NO_TIMEOUT
from detfit.distributed.failures import as_failure, claim_failure, recorded_failure
from detfit.distributed.machine import usable_cores
from detfit.distributed.network import GLOO_INTERFACE
from detfit.distributed.rank import RankContext, connected
from detfit.distributed.threads import in_thread
from detfit.distributed.topology import Topology
from detfit.distributed.watchdog import Hang, Watchdog
from detfit.errors import BrokenJobError, DetfitError, StoppedError
from detfit.garbage import collector_paused
from detfit.messages import exit_now, listing, outlive_the_reader
from detfit.redaction import CONCEALED

T = TypeVar("T")
_LOOPBACK = "127.0.0.1"
_FAILED = 70  # a rank's exit code once it has recorded its failure in the store

_threads_before_forking: int | None = None


def allow_fork() -> None:
    """Let ranks be forked, which spares each the seconds of importing torch. Only for a process that has run nothing.

    OpenMP's threads and CUDA do not survive a fork, so the launcher keeps to one thread, and GPU machines never fork.
    """
    global _threads_before_forking
    if sys.platform == "linux" and not torch.cuda.device_count() and _threads_before_forking is None:
        _threads_before_forking = torch.get_num_threads()
        torch.set_num_threads(1)


def threads_for_each(topology: Topology) -> int:
    threads = _threads_before_forking or torch.get_num_threads()
    if "OMP_NUM_THREADS" in os.environ:
        return threads
    shared_by = 1 if topology.is_slurm else topology.local_ranks  # srun has shared the cores out already
    return max(1, min(threads // shared_by, usable_cores(topology)))


@contextmanager
def starting_processes() -> Iterator[Any]:
    """A multiprocessing context. What it starts in here gets no stop signal until it calls `signals.unblock`."""
    if not _threads_before_forking:
        resource_tracker.ensure_running()  # starting it later would unblock the signals
    # A spawned process runs its parent's script again, which would train again unless the script guards against it.
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        with signals.blocked():
            yield multiprocessing.get_context("fork" if _threads_before_forking else "spawn")
    finally:
        sys.modules["__main__"] = main


def launch(work: Callable[[RankContext], T], topology: Topology, hang_seconds: float) -> T:
    """Run `work` on every rank, and return rank 0's result or raise the job's first failure. No rank outlives this."""
    listener = socket.create_server((_LOOPBACK, 0), backlog=1024)
    port = listener.getsockname()[1]
    ranks: list[_RankProcess] = []
    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 2:
            raise StoppedError("Interrupted three times: ended without waiting for a checkpoint.", number)
        for rank in ranks:
            rank.signal(number)

    try:
        with signals.handled_by(pass_on):
            with starting_processes() as processes:  # a signal waits until every rank exists to be told
                for n in range(topology.ranks):
                    ranks.append(_RankProcess(processes, topology, n, port))
            # Threads, the store's among them, start only after the last fork.
            store = dist.TCPStore(
                _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            payload = pickle.dumps((work, GIVEN, CONCEALED))
            for rank in ranks:
                rank.hand_over(payload)
            del payload
            _supervise(ranks, store, hang_seconds)
            return ranks[0].answer.result(timeout=10)
    except BrokenJobError as error:
        error.step = max(rank.last_seen()[0] for rank in ranks)
        if received:  # whoever sent the signal wants no restart
            raise DetfitError(*error.args) from None
        raise
    finally:
        for rank in ranks:
            rank.end()


class _RankProcess:
    def __init__(self, processes: Any, topology: Topology, rank: int, port: int) -> None:
        self._pipe, far_end = processes.Pipe()
        self._whereabouts = processes.RawArray("c", b"0 set-up".ljust(64, b"\0"))
        context = RankContext(topology, rank, rank, 0, Activity(self._whereabouts))
        arguments = (signals.Parent(), _rank_main, context, far_end, port, threads_for_each(context.topology))
        self.process = processes.Process(target=signals.run_as_child, args=arguments, name=f"Rank {context.rank}")
        self.process.start()
        far_end.close()

    def hand_over(self, payload: bytes) -> None:
        """From a thread, because a rank reads only after its imports, and may die or freeze before."""

        def exchange(unsent: list[bytes]) -> Any:
            self._pipe.send_bytes(unsent.pop())
            return self._pipe.recv()

        self.answer = in_thread(partial(exchange, [payload]))

    def last_seen(self) -> tuple[int, str]:
        """The step and the phase."""
        step, _, phase = self._whereabouts.value.decode().partition(" ")
        return int(step), phase

    def signal(self, number: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def end(self) -> None:
        self.process.kill()
        self.process.join()


def _supervise(ranks: Sequence[_RankProcess], store: dist.Store, hang_seconds: float) -> None:
    processes = [rank.process for rank in ranks]
    hangs: list[Hang] = []
    with Watchdog(store, len(processes), hang_seconds, hangs.append):
        while not hangs and None in (codes := [process.exitcode for process in processes]) and not any(codes):
            wait([process.sentinel for process in processes if process.exitcode is None], timeout=0.1)
    if hangs:
        stuck = [n for n, process in enumerate(processes) if any(process.pid == b.pid for b in hangs[0].culprits)]
        raise BrokenJobError(hangs[0].message, f"rank {listing(stuck)} hung" if stuck else "the ranks hung", stuck)
    # A rank that was killed makes the others fail with broken connections, and is the real cause.
    for number, rank in enumerate(ranks):
        if (code := rank.process.exitcode or 0) not in (0, _FAILED):
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            step, phase = rank.last_seen()
            message = f"Rank {number} {how} (phase: {phase}; step {step})."
            if -code in (signal.SIGKILL, signal.SIGABRT):  # the kernel's way, and that of native code
                message += " If that was for lack of memory, lower micro_batch_size or data.workers."
            raise BrokenJobError(message, f"rank {number} {how}", [number])
    if any(codes):
        raise recorded_failure(store) or DetfitError("A rank failed, and could not say why.")


def _rank_main(context: RankContext, pipe: Connection, port: int, threads: int) -> None:
    for number in signals.stop_signals():  # for before and after `connected`, when there is nothing to save
        signal.signal(number, lambda *_: None)
    outlive_the_reader()
    torch.set_num_threads(threads)
    if sys.platform == "linux":
        os.environ.setdefault(GLOO_INTERFACE, "lo")
    # A store client serves one call at a time, and the process group's calls can block.
    store, group_store = (dist.TCPStore(_LOOPBACK, port, timeout=NO_TIMEOUT) for _ in range(2))
    code = 0
    try:
        with (
            Watchdog(store, context.topology.ranks, 0, None, context.rank, context.activity),
            connected(context, group_store),
        ):
            with context.activity.during("set-up", long_call=True), collector_paused():
                work, given, concealed = pickle.loads(pipe.recv_bytes())
                GIVEN.update(given)
                CONCEALED.update(concealed)
            pipe.send(work(context))
    except BaseException as error:
        claim_failure(store, as_failure(error, context.rank, context.activity.phase))
        code = _FAILED
    exit_now(code)
