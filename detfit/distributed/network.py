"""The network interface that the job's own sockets and gloo's listen on.

gloo takes the address of the machine's host name, which Debian and Ubuntu map to loopback. Other nodes then cannot
reach it, although NCCL, which goes by interfaces, connects.
"""

import os
import socket
from ipaddress import ip_address

import psutil
import torch.distributed as dist

from detfit.errors import UserError

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def job_address(store: dist.Store, host: str, rank: int, ranks: int) -> str:
    """This machine's address among the job's nodes, or loopback if there are no others. All ranks call this."""
    own = _address_towards(host)
    store.set(f"address/{rank}", own)
    entries = psutil.net_if_addrs().get(os.getenv(GLOO_INTERFACE, "").partition(",")[0], [])
    for family in (socket.AF_INET, socket.AF_INET6):
        if chosen := [entry.address for entry in entries if entry.family == family and "%" not in entry.address]:
            return chosen[0]
    if not ip_address(own).is_loopback:
        return own
    # This is rank 0's node, which needs the way back to another.
    addresses = (address.decode() for address in store.multi_get([f"address/{n}" for n in range(ranks)]))
    remote = next((address for address in addresses if not ip_address(address).is_loopback), None)
    return _address_towards(remote) if remote else own


def choose_gloo_interface(store: dist.Store, host: str, rank: int, ranks: int) -> None:
    """Where gloo would choose loopback, take the interface with the job's address. All ranks call this."""
    own = job_address(store, host, rank, ranks)
    if GLOO_INTERFACE in os.environ or ip_address(own).is_loopback or not _name_gives_loopback():
        return
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            os.environ[GLOO_INTERFACE] = interface
            return
    raise UserError(
        f"The host name {socket.gethostname()} resolves to loopback, and no interface has the address {own}. Set "
        f"{GLOO_INTERFACE} to the interface that reaches the other nodes."
    )


def _address_towards(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket picks the route and sends nothing."""
    for family, kind, _, _, address in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
        except OSError:  # such as an IPv6 address on a machine without IPv6
            continue
    raise UserError(f"{socket.gethostname()} has no route to {host}. Check MASTER_ADDR.")


def _name_gives_loopback() -> bool:
    try:
        return ip_address(socket.getaddrinfo(socket.gethostname(), None)[0][4][0]).is_loopback
    except socket.gaierror:  # gloo then falls back to loopback
        return True
