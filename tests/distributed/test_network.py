"""Which interface gloo gets. The machines here are made up, and no packet is sent."""

import os
import socket
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from detfit.distributed import collectives, network
from detfit.distributed.network import GLOO_INTERFACE, choose_gloo_interface
from detfit.errors import DetfitError, UserError

INTERFACES = {"lo": "127.0.0.1", "docker0": "198.51.100.1", "ib0": "192.0.2.7"}


@pytest.fixture
def chosen(monkeypatch):
    def choose(name_gives, routes, other_rank="192.0.2.8", env=()):
        def resolve(*_):
            if name_gives is None:
                raise socket.gaierror
            return [(0, 0, 0, "", (name_gives, 0))]

        entries = {
            name: [SimpleNamespace(address=address, family=socket.AF_INET)] for name, address in INTERFACES.items()
        }
        monkeypatch.setattr("psutil.net_if_addrs", lambda: entries)
        monkeypatch.setattr("socket.getaddrinfo", resolve)
        monkeypatch.setattr(network, "_address_towards", routes.__getitem__)
        monkeypatch.setattr("os.environ", dict(env))
        store = dist.HashStore()
        store.set("address/1", other_rank)
        choose_gloo_interface(store, "master", 0, 2)
        return os.environ.get(GLOO_INTERFACE)

    return choose


@pytest.mark.parametrize("name_gives", ["127.0.1.1", "::1", None])
def test_a_loopback_host_name_gives_way_to_the_interface_that_reaches_the_master(chosen, name_gives):
    assert chosen(name_gives, {"master": "192.0.2.7"}) == "ib0"


def test_the_masters_own_node_takes_the_way_back_to_another(chosen):
    assert chosen("127.0.1.1", {"master": "127.0.0.1", "192.0.2.8": "192.0.2.7"}) == "ib0"


def test_what_works_already_is_left_alone(chosen):
    assert chosen("192.0.2.7", {"master": "198.51.100.1"}) is None
    assert chosen("127.0.1.1", {"master": "127.0.0.1"}, other_rank="127.0.0.1") is None
    assert chosen("127.0.1.1", {"master": "192.0.2.7"}, env={GLOO_INTERFACE: "mine"}) == "mine"


def test_an_address_without_an_interface_names_the_setting(chosen):
    with pytest.raises(UserError, match=GLOO_INTERFACE):
        chosen("127.0.1.1", {"master": "192.0.2.99"})


def test_a_group_that_cannot_connect_names_the_setting(monkeypatch):
    monkeypatch.setenv(GLOO_INTERFACE, "absent0")
    with pytest.raises(DetfitError, match=rf"absent0.* Set {GLOO_INTERFACE} on each node"):
        collectives.connect(dist.HashStore(), 0, 1, torch.device("cpu"), "gloo")
