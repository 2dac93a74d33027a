"""Start-up and recovery take messages in proportion to the number of ranks.

The ranks and agents are threads. The driver, the channels, the agents' fan-out, the ranks' links,
the store, the choice of addresses and the exchange of Gloo's keys are the real ones.
"""

import contextlib
import os
import resource
import socket
import struct
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from hpcdl.control import messages
from hpcdl.control.channel import Channel
from hpcdl.control.job_folder import JobFolder
from hpcdl.launch.agent.rank_links import RankLinks
from hpcdl.launch.driver import multi_host
from hpcdl.launch.driver.job import Plan
from hpcdl.launch.request import Request
from hpcdl.runtime.bootstrap import rendezvous_server
from hpcdl.runtime.bootstrap.engine_builder import gather_layout
from hpcdl.runtime.bootstrap.gloo_keys import KeyExchange
from hpcdl.runtime.bootstrap.host_links import HostLinks
from hpcdl.runtime.discovery import Launch
from hpcdl.runtime.driver_link import DriverLink

PER_HOST = 8
pytestmark = pytest.mark.timeout(300)


def start_up(store, secret, host):
    """What `init()` says through the store."""

    def gather(info):
        info.alias = host
        return store.gather(info)

    def gloo_value(rank):  # its host and address, and a number for each peer
        return (b"node %d" % rank).ljust(160, b"\0") + peers

    layout = gather_layout(store.rank, gather, {"chunk_bytes": 1 << 18}, secret)
    with contextlib.closing(HostLinks(store, layout.first_ranks, layout.hosts, secret)) as links:
        links.choose_address(on_one_machine=True)
    keys, peers = KeyExchange(store), struct.pack(f"{store.size}q", *range(store.size))
    keys.set(str(store.rank), gloo_value(store.rank))
    last = store.size - 1
    assert keys.get(str(last)) == gloo_value(last) and keys.conclude(None) is None


class Traffic:
    """Counts what any channel sends."""

    def __init__(self, monkeypatch):
        self.lines = []

        def count(channel, line):
            self.lines.append((channel, line))
            with contextlib.suppress(OSError):
                channel._link.sendall(line)  # not through its thread, which halves the switches

        monkeypatch.setattr(Channel, "send_line", count)

    def take(self, driver_channels=()):
        lines, self.lines = self.lines, []
        own = [len(line) for channel, line in lines if channel in driver_channels]
        return Counter(
            messages=len(lines),
            bytes=sum(len(line) for _, line in lines),
            longest=max(len(line) for _, line in lines),
            from_driver=len(own),
            driver_bytes=sum(own),
        )


@pytest.fixture
def traffic(monkeypatch):
    monkeypatch.setenv("HPCDL_HEARTBEAT_TIMEOUT_SECONDS", "240")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield Traffic(monkeypatch)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def simulate_elastic_job(size, traffic, folder, monkeypatch):
    """Returns the traffic of its start, and of the recovery from the loss of a host's ranks."""
    counts, driver_channels, ranks = [], set(), []

    def phase_of(parties):
        return threading.Barrier(parties, lambda: counts.append(traffic.take(driver_channels)), 240)

    phases = phase_of(size), phase_of(size - PER_HOST)

    class SimulatedHost:
        has_answered = True

        def __init__(self, host, *_):
            self.host, self.lock = host, threading.Lock()
            self.folder = JobFolder(folder / f"{size}-{host}")
            self.folder.path.mkdir()
            self.folder.create_secret()
            self.drivers, self.agents = map(Channel, socket.socketpair())
            self.links = RankLinks(self.folder, 60, self.agents.send, self.in_turn)
            self.send = self.drivers.send
            driver_channels.add(self.drivers)
            self.agents.listen(lambda message: self.in_turn(self.obey, message))

        def listen(self, on_message, _):
            self.drivers.listen(lambda message: message and on_message(self, message))

        def beat(self):
            return None

        def wait(self, _):
            self.drivers.close()
            self.links.listener.close()

        def in_turn(self, action, *arguments):
            with self.lock:
                action(*arguments)

        def obey(self, message):
            if isinstance(message, messages.Start):
                self.links.add(message.worker, os.getpid())
                ranks.append(pool.submit(self.be_rank, message.worker))
            elif isinstance(message, messages.ToRanks):
                self.links.obey(message)

        def be_rank(self, worker):
            link, is_lost = DriverLink(self.folder, worker), worker < PER_HOST
            try:
                store = None
                for phase in phases[: 1 if is_lost else 2]:
                    if store:  # a real rank's collective fails
                        assert store._rounds.get(timeout=240) is None
                    world, store = link.next_world()
                    start_up(store, world.secret, self.host)
                    link.send(messages.Joined(world.generation))
                    phase.wait()
            finally:
                link.leave()
                self.agents.send(messages.Exited(worker, int(is_lost)))

    monkeypatch.setattr(multi_host, "AgentProcess", SimulatedHost)
    hosts = ",".join(f"127.0.0.{number + 1}:{PER_HOST}" for number in range(size // PER_HOST))
    with ThreadPoolExecutor(size) as pool:
        ending = Request(size, hosts, min_np=1).run(Plan(["train"]))
    assert [each.result() for each in ranks] == [None] * size and ending.exit_code == 0
    return counts


def test_start_up_and_recovery_grow_linearly(traffic, tmp_path, monkeypatch):
    jobs = {size: simulate_elastic_job(size, traffic, tmp_path, monkeypatch) for size in (16, 160)}
    print(jobs)
    for size, phases in jobs.items():
        hosts = size // PER_HOST
        for phase, starts in zip(phases, (size, 0)):
            # Seven rounds take three messages a rank each, and one for each agent.
            assert phase["messages"] < 31 * size
            assert phase["from_driver"] <= starts + 11 * hosts
            assert phase["longest"] < 2000 + 150 * size


def test_the_rendezvous_server_sends_each_round_once(traffic, tmp_path, monkeypatch):
    size, create_server = 16, socket.create_server
    server = create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    monkeypatch.setattr(socket, "create_server", lambda at: server if at[1] else create_server(at))
    monkeypatch.setenv("HPCDL_PORT", str(port))
    monkeypatch.setenv("HPCDL_KEY_FILE", str(tmp_path / "key"))

    def be_rank(rank):
        launch = Launch("test", rank, size, False, "job", "127.0.0.1")
        with rendezvous_server.connect(launch) as (store, secret):
            start_up(store, secret, f"node{rank // PER_HOST}")

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(be_rank, range(size)))
    # Seven rounds, there and back, and at most one notice that a rank has left.
    assert 14 * (size - 1) <= traffic.take()["messages"] <= 15 * (size - 1)
