"""Running as one rank of a job that torchrun, SLURM or Kubeflow started. With no launcher of ours, ranks keep watch."""

import os
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from detfit.distributed import signals
from detfit.distributed.collectives import NO_TIMEOUT
from detfit.distributed.failures import as_failure, claim_failure, end_hung_job, recorded_failure
from detfit.distributed.launch import starting_processes, threads_for_each
from detfit.distributed.network import choose_gloo_interface, job_address
from detfit.distributed.peer_monitor import PeerMonitor, another_rank_failed
from detfit.distributed.rank import RankContext, connected
from detfit.distributed.topology import Launcher, Topology
from detfit.distributed.watchdog import Watchdog
from detfit.errors import DetfitError, StoppedError
from detfit.messages import exit_now, listing, outlive_the_reader, printable

T = TypeVar("T")
_POLL_SECONDS = 0.05
_LEAST_ARRIVAL_SECONDS = 10
_LEAVING_SECONDS = 5


def run_as_rank(work: Callable[[RankContext, Watchdog], T], topology: Topology, hang_seconds: float) -> T:
    """Run `work` in this process. Where the launcher starts one process on each node, also in the node's other ranks.

    `work` is pickled for those. They need no supervision, because the ranks watch each other.
    """
    launcher, threads = topology.launcher, threads_for_each(topology)
    assert launcher is not None
    others = []
    try:
        for n in range(1, topology.local_ranks) if launcher.one_per_node else ():
            own = replace(topology, launcher=replace(launcher, rank=launcher.rank + n, local_rank=n))
            with starting_processes() as processes:
                arguments = (signals.Parent(), _other_rank_main, work, own, hang_seconds, threads)
                other = processes.Process(target=signals.run_as_child, args=arguments)
                other.start()
                others.append(other)
        return _run(work, topology, hang_seconds, threads)
    finally:
        deadline = time.monotonic() + _LEAVING_SECONDS
        for other in others:
            other.join(max(0, deadline - time.monotonic()))
            other.kill()


def _other_rank_main(*arguments: Any) -> NoReturn:
    outlive_the_reader()
    code = 0
    try:
        _run(*arguments)
    except DetfitError as error:
        code = error.exit_code
        if error.args:
            print(printable(f"error: {error}"), file=sys.stderr)
    exit_now(code)


def _run(work: Callable[[RankContext, Watchdog], T], topology: Topology, hang_seconds: float, threads: int) -> T:
    """Of several failing ranks, the first reports and the others only say that they end."""
    launcher = topology.launcher
    assert launcher is not None
    context = RankContext(topology, launcher.rank, launcher.local_rank, launcher.node)
    torch.set_num_threads(threads)
    store, group_store = meet(launcher, topology.ranks, max(hang_seconds, _LEAST_ARRIVAL_SECONDS))

    place = launcher.host, context.rank, topology.ranks
    watchdog = Watchdog(
        store, topology.ranks, hang_seconds, partial(end_hung_job, store), context.rank, context.activity
    )
    try:
        with watchdog, PeerMonitor(group_store, job_address(group_store, *place), context.rank, topology.ranks):
            choose_gloo_interface(group_store, *place)
            with connected(context, group_store):
                return work(context, watchdog)
    except StoppedError as stop:
        if context.rank:
            stop.args = ()  # rank 0 says it for all
        raise
    except Exception as error:
        failure = as_failure(error, context.rank, context.activity.phase)
        if isinstance(error, RuntimeError) and "gloo" in str(error) and "by peer" in str(error):
            failure = DetfitError(
                f"Rank {context.rank} lost a rank that was killed or crashed. Its node's log says why."
            )
        claim = claim_failure(store, failure)
        # The store goes with rank 0, which no rank lets succeed alone. So rank 0 has reported, or was killed.
        if claim in ("first", "store silent") or (claim == "store gone" and context.rank == 0):
            raise failure from None
        echo = DetfitError(another_rank_failed(context.rank))
        echo.exit_code = failure.exit_code
        if claim == "later":
            with suppress(dist.DistError):
                echo.exit_code = (recorded_failure(store) or echo).exit_code
            time.sleep(1)  # torchrun ends every rank once one exits, and the first has yet to report
        raise echo from None


def meet(launcher: Launcher, ranks: int, seconds: float) -> tuple[dist.Store, dist.Store]:
    """Two connections to a part of the launcher's store that no earlier attempt of this job has used."""
    hosts = launcher.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    advice = f"Check that {launcher.name} starts all {ranks} ranks (in an sbatch script, put srun before the command)"
    if launcher.one_per_node:
        advice = "Check that the nodes have equal numbers of GPUs (a process for each GPU needs LOCAL_RANK set)"
    try:
        timeout = timedelta(seconds=seconds)
        store = dist.TCPStore(launcher.host, launcher.port, is_master=hosts, wait_for_workers=False, timeout=timeout)
        token = _answer(store, launcher.rank) if launcher.rank else _invite(store, ranks, seconds, advice)
        group_store = dist.TCPStore(launcher.host, launcher.port, timeout=timeout)
    except dist.DistError as error:
        raise DetfitError(
            f"Rank {launcher.rank} could not meet rank 0 at {launcher.host}:{launcher.port}: "
            f"{str(error).splitlines()[0]}. {advice}, and that the port is free and open."
        ) from None
    for connection in (store, group_store):
        connection.set_timeout(NO_TIMEOUT)
    return dist.PrefixStore(token, store), dist.PrefixStore(token, group_store)


def _invite(store: dist.Store, ranks: int, seconds: float, advice: str) -> str:
    """torchrun's store keeps its keys across restarts, so rank 0 answers each rank's nonce with a fresh prefix."""
    token, deadline = uuid.uuid4().hex, time.monotonic() + seconds
    while absent := [rank for rank in range(1, ranks) if not store.check([f"detfit/{token}/{rank}"])]:
        if time.monotonic() > deadline:
            raise DetfitError(
                f"Rank {listing(absent)} did not arrive within {seconds:g} s (guards.hang_seconds). {advice}."
            )
        for rank in absent:
            if store.check([f"detfit/hello/{rank}"]):
                store.set(f"detfit/reply/{store.get(f'detfit/hello/{rank}').decode()}", token)
        time.sleep(_POLL_SECONDS)
    store.set(f"detfit/{token}/0", "all here")
    return token


def _answer(store: dist.Store, rank: int) -> str:
    nonce = uuid.uuid4().hex
    store.set(f"detfit/hello/{rank}", nonce)
    token = store.get(f"detfit/reply/{nonce}").decode()
    store.set(f"detfit/{token}/{rank}", "here")
    store.wait([f"detfit/{token}/0"])
    return token
