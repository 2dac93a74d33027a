"""Links the ranks into the side channel's tree: each to its node's first, and those to rank 0."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import queue
import socket
import struct
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control import handshake

Allgather = Callable[[Any], list[Any]]
Links = dict[int, socket.socket]

_LENGTH = struct.Struct("!I")
_RETRY_SECONDS = 0.005
_CONNECT_SECONDS = 10


@dataclass
class NodeMeeting:
    """The ranks of one node meet at a socket with no file, and share the first one's memory."""

    rank: int
    ranks: Sequence[int]
    secret: bytes
    has_exited: Callable[[int], bool]

    def __post_init__(self) -> None:
        self._timeout = settings.START_TIMEOUT.get()
        self._deadline = time.monotonic() + self._timeout
        place = f"{os.geteuid()} {list(self.ranks)}".encode() + self.secret
        self._address = f"\0hpcdl-{hashlib.sha256(place).hexdigest()[:32]}"

    def hold(self, tuning: dict[str, int]) -> tuple[Links, _core.SharedFile, dict[str, int]]:
        """Returns the links, the memory and the first rank's `tuning`."""
        if self.rank != self.ranks[0]:
            return self._attend()
        memory = _core.SharedFile()
        return self._host(memory, tuning) if len(self.ranks) > 1 else {}, memory, tuning

    def _host(self, memory: _core.SharedFile, tuning: dict[str, int]) -> Links:
        server = socket.socket(socket.AF_UNIX)
        try:
            server.bind(self._address)
        except OSError as error:
            server.close()
            raise InitError(f"two processes of this job claim to be rank {self.rank}") from error
        links: Links = {}
        try:
            # Closed before anybody is let go, so that a later init() never reaches this one.
            with contextlib.closing(handshake.Listener(server, self.secret)) as listener:
                self._collect(listener, links)
        except InitError as error:
            for link in links.values():
                with link:
                    _answer(link, {"error": str(error)}, memory)
            raise
        for link in links.values():
            _answer(link, {"tuning": tuning}, memory)
        return links

    def _collect(self, listener: handshake.Listener, links: Links) -> None:
        while missing := [rank for rank in self.ranks[1:] if rank not in links]:
            try:
                rank, link = listener.arrivals.get(timeout=0.1)
            except queue.Empty:
                self._check_hope(missing)
                continue
            if rank not in missing:
                links[-1] = link  # to be told as well
                raise InitError(f"two processes of this job claim to be rank {rank}")
            links[rank] = link

    def _attend(self) -> tuple[Links, _core.SharedFile, dict[str, int]]:
        first = self.ranks[0]
        with socket.socket(socket.AF_UNIX) as link:
            while link.connect_ex(self._address) != 0:
                self._check_exits(self.ranks[1:])  # first, as what may have made it give up
                self._check_hope([first])
                time.sleep(_RETRY_SECONDS)
            try:
                link.settimeout(2 * self._timeout)  # the first rank's deadline should come first
                handshake.introduce(link, self.secret, self.rank)
                length, descriptors, _, _ = socket.recv_fds(link, _LENGTH.size, 1)
                if not descriptors:
                    raise ConnectionError("it closed the connection")
                os.set_inheritable(descriptors[0], False)
                memory = _core.SharedFile(descriptors[0])
                answer = json.loads(handshake.read_exactly(link, _LENGTH.unpack(length)[0]))
            except OSError as error:
                self._check_exits(self.ranks[1:])
                raise InitError(f"lost rank {first} during init(): {error}") from error
            if "error" in answer:
                raise InitError(answer["error"])
            return {first: link.dup()}, memory, answer["tuning"]

    def _check_exits(self, ranks: Sequence[int]) -> None:
        for rank in ranks:
            if self.has_exited(rank):
                raise InitError(f"rank {rank} exited without calling init()")

    def _check_hope(self, missing: list[int]) -> None:
        self._check_exits(missing)
        if time.monotonic() > self._deadline:
            raise InitError(
                f"rank {', '.join(map(str, missing))} did not call init() on "
                f"{socket.gethostname()} within {self._timeout} s. Every rank must; if they are "
                "only slow to start, raise HPCDL_START_TIMEOUT"
            )


def _answer(link: socket.socket, answer: dict[str, Any], memory: _core.SharedFile) -> None:
    body = json.dumps(answer).encode()
    with contextlib.suppress(OSError):  # the side channel reports a rank that has died since
        socket.send_fds(link, [_LENGTH.pack(len(body)) + body], [memory.descriptor])


def first_ranks(nodes: Sequence[str], transport: str) -> list[int]:
    """For each rank, the first rank on its node."""
    first_on: dict[str, int] = {}
    firsts = [first_on.setdefault(node, rank) for rank, node in enumerate(nodes)]
    if transport == "shm" and len(first_on) > 1:
        raise InitError(f"the transport is shm, but the ranks are on {len(first_on)} nodes")
    return firsts


def hand_over(links: Links) -> dict[int, int]:
    return {rank: link.detach() for rank, link in links.items()}


def link_nodes(
    rank: int, first_ranks: Sequence[int], machines: Sequence[str], secret: bytes, gather: Allgather
) -> Links:
    """Collective. A node that cannot reach rank 0 gets a warning, since its job can still run."""
    links: Links = {}
    problem = None
    if rank == 0:
        server = socket.socket()
        server.bind(("127.0.0.1" if len(set(machines)) == 1 else "", 0))
        with contextlib.closing(handshake.Listener(server, secret)) as listener:
            gather(server.getsockname()[1])
            problems = gather(None)
        while not listener.arrivals.empty():
            peer, link = listener.arrivals.get()
            links[peer] = link
        for peer, peer_problem in enumerate(problems):
            if peer_problem and peer in links:
                links.pop(peer).close()
    else:
        port = gather(None)[0]
        host = "127.0.0.1" if machines[rank] == machines[0] else machines[0]
        if rank in first_ranks:
            try:
                with socket.create_connection((host, port), _CONNECT_SECONDS) as link:
                    handshake.introduce(link, secret, rank)
                    links[0] = link.dup()
            except OSError as error:
                problem = f"rank {rank} cannot reach rank 0 at {host}:{port} ({error})"
                warnings.warn(
                    f"{problem}. The job goes on, but if a rank on another node dies, only the "
                    "launcher or MPI will notice.",
                    stacklevel=2,
                )
        gather(problem)
    for link in links.values():
        _notice_lost_hosts(link)
    return links


def _notice_lost_hosts(link: socket.socket) -> None:
    """A host that loses power closes no socket. Its kernel answers however busy the rank is."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 60_000)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
