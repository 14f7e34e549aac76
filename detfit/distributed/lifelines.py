"""Ending the job within seconds of one rank's failure, where no launcher of ours is there to do it.

A rank that waits in NCCL does not notice that its peer is gone, and heartbeats cannot tell a dead rank from a slow
one. So rank 0 keeps an idle TCP connection to each other rank. A rank that leaves sends its exit code over it, and the
kernel closes that of a rank that is killed.
"""

import os
import socket
import struct
import sys
import threading
from contextlib import suppress
from typing import Self

import torch.distributed as dist

from detfit.distributed.heartbeat import INTERVAL_SECONDS
from detfit.errors import DetfitError, StoppedError

_CONNECTING_SECONDS = 60
_GRACE_SECONDS = 3  # for the failed rank to report, and for a rank with an error of its own to raise it
_RANK = struct.Struct("!I")


class Lifelines:
    def __init__(self, store: dist.Store, host: str, rank: int, ranks: int) -> None:
        """All ranks make theirs at about the same time. `host` is rank 0's."""
        try:
            self._peers = {0: _call(store, host, rank)} if rank else _accept(store, ranks - 1)
        except OSError as error:
            raise DetfitError(
                f"Rank {rank} could not connect the ranks with rank 0 at {host}: {error}. Check MASTER_ADDR, and that "
                "the nodes reach each other on all TCP ports."
            ) from None
        self._rank, self._closed = rank, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        for connection in self._peers.values():
            connection.setblocking(False)
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        in_good_order = error is None or isinstance(error, StoppedError)
        self.close(0 if in_good_order else getattr(error, "exit_code", 1))

    def close(self, exit_code: int) -> None:
        """Stop watching. Any code but 0 ends the other ranks."""
        self._closed.set()
        self._thread.join()
        self._send(exit_code)
        while self._peers:
            self._peers.popitem()[1].close()

    def _send(self, exit_code: int) -> None:
        for connection in self._peers.values():
            with suppress(OSError):
                connection.send(bytes([exit_code]))

    def _watch(self) -> None:
        while not self._closed.wait(INTERVAL_SECONDS):
            for peer, connection in list(self._peers.items()):
                received = _received(connection)
                if received == b"\0":
                    self._peers.pop(peer).close()
                elif received is not None:
                    killed = f"Rank {peer} was killed or crashed. Its node's log says why, such as lack of memory."
                    self._end(another_rank_failed(self._rank) if received else killed, received[0] if received else 1)
                    return

    def _end(self, message: str, exit_code: int) -> None:
        self._send(exit_code)
        if not self._closed.wait(_GRACE_SECONDS):
            print(f"error: {message}", file=sys.stderr, flush=True)
            os._exit(exit_code)  # the main thread may never return


def another_rank_failed(rank: int) -> str:
    return f"Rank {rank} ends because another rank failed."


def _accept(store: dist.Store, count: int) -> dict[int, socket.socket]:
    both = socket.has_dualstack_ipv6()
    family, peers = socket.AF_INET6 if both else socket.AF_INET, {}
    with socket.create_server(("", 0), family=family, backlog=count, dualstack_ipv6=both) as server:
        server.settimeout(_CONNECTING_SECONDS)
        store.set("lifelines", str(server.getsockname()[1]))
        for _ in range(count):
            connection, _ = server.accept()
            (rank,) = _RANK.unpack(connection.recv(_RANK.size, socket.MSG_WAITALL))
            peers[rank] = connection
    return peers


def _call(store: dist.Store, host: str, rank: int) -> socket.socket:
    connection = socket.create_connection((host, int(store.get("lifelines"))), _CONNECTING_SECONDS)
    connection.sendall(_RANK.pack(rank))
    return connection


def _received(connection: socket.socket) -> bytes | None:
    """A peer's exit code, nothing if the connection is closed, and None while the peer runs."""
    try:
        return connection.recv(1)
    except BlockingIOError:
        return None
    except OSError:
        return b""
