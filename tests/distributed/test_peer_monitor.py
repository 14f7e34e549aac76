import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import Empty, Queue

import psutil
import pytest
import torch.distributed as dist

from detfit.distributed import peer_monitor
from detfit.distributed.peer_monitor import PeerMonitor
from detfit.errors import StoppedError, UserError


@pytest.mark.parametrize("leaver", [0, 2])
@pytest.mark.parametrize(
    ("error", "codes"), [(None, []), (StoppedError(""), []), (UserError(), [2, 2]), (KeyError(), [1, 1])]
)
def test_only_a_failure_ends_the_other_ranks_and_with_its_exit_code(monkeypatch, leaver, error, codes):
    store, exits = dist.HashStore(), Queue()
    monkeypatch.setattr("os._exit", exits.put)
    monkeypatch.setattr(peer_monitor, "INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(peer_monitor, "_GRACE_SECONDS", 0)
    with ThreadPoolExecutor(3) as pool:
        ranks = list(pool.map(lambda rank: PeerMonitor(store, "127.0.0.1", rank, 3), range(3)))
    with ExitStack() as staying:
        for rank in {0, 1, 2} - {leaver}:
            staying.enter_context(ranks[rank])
        with suppress(Exception), ranks[leaver]:
            if error:
                raise error
        assert [exits.get(timeout=10) for _ in codes] == codes
        with pytest.raises(Empty):
            exits.get(timeout=0.1)


def test_rank_0_listens_on_the_jobs_address_alone_and_ignores_callers_without_the_token():
    store = dist.HashStore()
    with ThreadPoolExecutor(1) as pool, ExitStack() as strangers:
        first = pool.submit(PeerMonitor, store, "127.0.0.1", 0, 2)
        address, port, _ = json.loads(store.get("peer monitor"))
        listening = [own.laddr for own in psutil.Process().net_connections() if own.status == psutil.CONN_LISTEN]
        assert [own.ip for own in listening if own.port == port] == ["127.0.0.1"]
        for says in (b"", b"\0\0\0\1", bytes(16) + b"\0\0\0\1\1"):
            strangers.enter_context(socket.create_connection((address, port))).sendall(says)
        with pytest.raises(TimeoutError):
            first.result(timeout=0.3)
        with PeerMonitor(store, "127.0.0.1", 1, 2) as second, first.result(timeout=10) as own:
            assert own._peers[1].getpeername() == second._peers[0].getsockname()
