"""Ending a job in which a rank hangs or has failed, and saying which."""

import re
import socket
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from typing import Self

import torch.distributed as dist

from detfit.distributed import collectives
from detfit.distributed.activity import FINISHED, Activity
from detfit.distributed.failures import end_hung_job
from detfit.distributed.network import choose_gloo_interface, job_address
from detfit.distributed.peer_monitor import PeerMonitor
from detfit.distributed.watchdog import Watchdog
from detfit.plugins import private

_LONG_HOOKS = ("prepare_data", "setup", "configure_model", "save_checkpoint")


class Supervision(ExitStack):
    """Watches the ranks while it is entered. All ranks enter it together."""

    def __init__(self, host: str, hang_seconds: float, waits_only: bool) -> None:
        super().__init__()
        self.activity, self._has_failed = Activity(), False
        self._host, self._hang_seconds, self._waits_only = host, hang_seconds, waits_only

    def __enter__(self) -> Self:
        rank, ranks, group_store = collectives.rank(), collectives.ranks(), private.default_store()
        self.activity.enter("loading a batch, or between hooks")
        collectives.count_in(self.activity)
        choose_gloo_interface(group_store, self._host, rank, ranks)
        address = job_address(group_store, self._host, rank, ranks)
        store = _own_store(address)
        self._peer_monitor = self.enter_context(PeerMonitor(store, address, rank, ranks))
        collectives.connect_notes()
        self.callback(self._leave_together)  # rank 0's store has to outlive every watchdog
        on_hang, limit = partial(end_hung_job, store), self._hang_seconds
        self.enter_context(
            Watchdog(store, ranks, limit, on_hang, rank, self.activity, "hang_seconds", self._waits_only)
        )
        self.callback(self._leave_together)  # a rank that left early would look frozen to those that still work
        return self

    def during(self, action: str) -> AbstractContextManager[None]:
        """Every hook is progress, and is named if it hangs."""
        name, hook = hook_named(action)
        return self.activity.during(name, long_call=hook in _LONG_HOOKS)

    def note_failure(self) -> None:
        """From here on this rank takes the time that it needs to end, and those that have not failed end at once."""
        self._has_failed = True
        self._peer_monitor.close(exit_code=1)

    def _leave_together(self) -> None:
        if not self._has_failed:
            self.activity.enter(FINISHED)
            collectives.post_note(None)()


def _own_store(address: str) -> dist.Store:
    """The process group's connection to its store can block. Rank 0 serves this one, on its `address` alone."""
    if collectives.rank():
        place: tuple[str, int] = collectives.broadcast(None)
        return dist.TCPStore(*place)
    server = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = server.getsockname()[1]
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
    collectives.broadcast((address, port))
    return store


@cache
def hook_named(action: str) -> tuple[str, str]:
    """`[Callback]Timer{...}.on_fit_start` gives `Timer.on_fit_start` and `on_fit_start`."""
    name = re.sub(r"^\[\w+\]|\{.*\}", "", action)
    return name, name.rpartition(".")[2]
