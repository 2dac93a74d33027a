"""Hosts, here threads with addresses on the loopback device, choose how to reach each other."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcdl.common.errors import InitError
from hpcdl.runtime.bootstrap import host_links
from hpcdl.system import interfaces

from support.stores import connected_stores

DOCKER = "127.17.0.1"  # all hosts have it, and it leads to none of the others


@pytest.fixture
def choose(monkeypatch):
    """Takes each host's interfaces. A host listens only at its address 127.0.1.N."""
    own = threading.local()
    create_server = socket.create_server
    monkeypatch.setattr(interfaces, "ipv4_addresses", lambda: own.interfaces)
    monkeypatch.setenv("HPCDL_NETWORK_INTERFACES", "virbr0,docker0,eno1,enp3s0,ib0,eth0")
    monkeypatch.setattr(socket, "create_server", lambda _: create_server((own.address, 0)))

    def run(*hosts):
        ranks = range(len(hosts))

        def on_host(rank):
            own.interfaces, own.address = {"lo": "127.0.0.1", **hosts[rank]}, f"127.0.1.{rank + 1}"
            links = host_links.HostLinks(stores[rank], ranks, "abc", b"secret")
            with contextlib.closing(links):
                try:
                    return links.choose_address(on_one_machine=False)
                except InitError as error:
                    stores[rank].cancel("it is over")
                    return error

        stores = connected_stores(len(hosts))
        with ThreadPoolExecutor(len(hosts)) as pool:
            return list(pool.map(on_host, ranks, timeout=60))

    return run


def test_each_host_finds_its_own_interface_whatever_the_name(choose):
    chosen = choose(
        {"docker0": DOCKER, "eno1": "127.0.1.1"},
        {"enp3s0": "127.0.1.2", "docker0": DOCKER},
        {"virbr0": "127.9.9.9", "docker0": DOCKER, "ib0": "127.0.1.3"},
    )
    assert chosen == ["127.0.1.1", "127.0.1.2", "127.0.1.3"]


def test_all_hear_which_host_cannot_be_reached(choose):
    errors = choose({"eth0": "127.0.1.1"}, {"docker0": DOCKER}, {"eth0": "127.0.1.3"})
    assert [error.is_odd_one_out for error in errors] == [False, True, False]
    for error in errors:
        assert "b has no address that all" in str(error) and f"docker0 ({DOCKER})" in str(error)


def test_a_link_that_its_caller_gave_up_on_does_not_count(choose, monkeypatch):
    def introduce_too_late(link, secret, rank):
        introduce(link, secret, rank)
        if rank == 2 and link.getpeername()[0] == "127.0.1.1":
            raise TimeoutError

    introduce = host_links.handshake.introduce
    monkeypatch.setattr(host_links.handshake, "introduce", introduce_too_late)
    for error in choose(*({"eth0": f"127.0.1.{number}"} for number in (1, 2, 3))):
        assert "a has no address that all other hosts reach: c tried" in str(error)


def test_a_missing_name_fails_at_once_and_lists_the_choices(monkeypatch):
    monkeypatch.setenv("HOROVOD_GLOO_IFACE", "nosuch0, lo")
    assert interfaces.candidates() == {"lo": "127.0.0.1"}
    monkeypatch.setenv("HPCDL_NETWORK_INTERFACES", "nosuch0")
    with pytest.raises(InitError, match=r"no interface named nosuch0 .* lo \(127.0.0.1\)"):
        interfaces.candidates()
