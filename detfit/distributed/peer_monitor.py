"""Ending the job within seconds of one rank's failure, where no launcher of ours is there to do it.

A rank that waits in NCCL does not notice that its peer is gone, and heartbeats cannot tell a dead rank from a slow
one. So rank 0 keeps an idle TCP connection to each other rank. A rank that leaves sends its exit code over it, and the
kernel closes that of a rank that is killed. A caller counts only if it opens with the job's token.
"""

import json
import os
import secrets
import selectors
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Self

import torch.distributed as dist

from detfit.distributed.heartbeat import INTERVAL_SECONDS
from detfit.errors import DetfitError, StoppedError

_CONNECTING_SECONDS = 60
_GRACE_SECONDS = 3  # for the failed rank to report, and for a rank with an error of its own to raise it
_TOKEN_BYTES = 16
_GREETING = struct.Struct(f"!{_TOKEN_BYTES}sI")  # the token and the rank


class PeerMonitor:
    def __init__(self, store: dist.Store, address: str, rank: int, ranks: int) -> None:
        """All ranks make theirs at about the same time. Rank 0 listens on its `address` alone."""
        try:
            self._peers = {0: _call(store, rank)} if rank else _accept(store, address, ranks)
        except OSError as error:
            raise DetfitError(
                f"Rank {rank} could not connect the ranks with rank 0: {error}. Check MASTER_ADDR, and that "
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


def _accept(store: dist.Store, address: str, ranks: int) -> dict[int, socket.socket]:
    """Callers are heard side by side, so that a stranger who says nothing holds nobody up."""
    token, deadline = secrets.token_bytes(_TOKEN_BYTES), time.monotonic() + _CONNECTING_SECONDS
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    peers: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), family=family, backlog=ranks + 64) as server:
        store.set("peer monitor", json.dumps([address, server.getsockname()[1], token.hex()]))
        with selectors.DefaultSelector() as selector:
            selector.register(server, selectors.EVENT_READ)
            callers: dict[Any, bytes] = {}  # with what each has said so far
            while len(peers) < ranks - 1:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"only {len(peers)} of {ranks - 1} ranks have called {address}")
                for key, _ in selector.select(timeout=1):
                    if key.fileobj is server:
                        caller = server.accept()[0]
                        callers[caller] = b""
                        selector.register(caller, selectors.EVENT_READ)
                    elif (greeting := _hear(key.fileobj, callers)) is not None:
                        selector.unregister(key.fileobj)
                        _admit(key.fileobj, greeting, token, peers)
            for stranger in callers:
                stranger.close()
    return peers


def _hear(caller: Any, callers: dict[Any, bytes]) -> bytes | None:
    """All that a caller has to say, or None while more may come."""
    part = b""
    with suppress(OSError):
        part = caller.recv(_GREETING.size - len(callers[caller]))
    callers[caller] += part
    return None if part and len(callers[caller]) < _GREETING.size else callers.pop(caller)


def _admit(caller: Any, greeting: bytes, token: bytes, peers: dict[int, socket.socket]) -> None:
    if len(greeting) == _GREETING.size and secrets.compare_digest(greeting[:_TOKEN_BYTES], token):
        peers[_GREETING.unpack(greeting)[1]] = caller
    else:
        caller.close()


def _call(store: dist.Store, rank: int) -> socket.socket:
    address, port, token = json.loads(store.get("peer monitor"))
    connection = socket.create_connection((address, port), _CONNECTING_SECONDS)
    connection.sendall(_GREETING.pack(bytes.fromhex(token), rank))
    return connection


def _received(connection: socket.socket) -> bytes | None:
    """A peer's exit code, nothing if the connection is closed, and None while the peer runs."""
    try:
        return connection.recv(1)
    except BlockingIOError:
        return None
    except OSError:
        return b""
