"""Forms a world without MPI: shared memory within each node, and Gloo between nodes."""

from __future__ import annotations

import contextlib
import importlib
import os
import secrets
import socket
from dataclasses import dataclass
from typing import Any

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control.store import Bulletin
from hpcdl.runtime import driver_link
from hpcdl.runtime.bootstrap import node_meeting, rendezvous_server
from hpcdl.runtime.bootstrap.host_links import HostLinks, UnreachableError
from hpcdl.runtime.discovery import Launch

# Failures in a row for which the driver knew no reason, before this rank gives up.
_ATTEMPTS = 5
_old_links: list[socket.socket] = []


@dataclass
class Formed:
    engine: _core.Engine
    rank: int
    hosts: list[str]


def through_hub(launch: Launch, tuning: dict[str, int]) -> Formed:
    _load_gloo()
    with rendezvous_server.meeting(launch) as (bulletin, secret):
        return _form(bulletin, secret, None, tuning)


def through_driver(orders: dict[str, bool], tuning: dict[str, int]) -> Formed:
    if orders["several_machines"]:
        _load_gloo()  # before a running job is interrupted for this rank
    driver = driver_link.link()
    failures = 0
    while True:
        world, bulletin = driver.next_world()
        _cut_old_links()
        try:
            formed = _form(bulletin, world.secret, world.hosts, tuning)
        except (InitError, OSError) as error:
            if not orders["elastic"]:
                raise
            if isinstance(error, UnreachableError):
                if error.is_odd_one_out:
                    raise
            elif not bulletin.why_cancelled:
                failures += 1
                if failures == _ATTEMPTS:
                    raise
                driver.tell("failed", generation=world.generation, reason=str(error))
        else:
            driver.guard(formed.engine)
            driver.tell("formed", generation=world.generation)
            _export_place(formed)
            return formed


def report_stop(rank: int, stalled: bool) -> None:
    if stalled:
        driver_link.link().tell("stalled")
    driver_link.link().tell("blame", rank=rank)


def _load_gloo() -> Any:
    try:
        return importlib.import_module("hpcdl.runtime.bootstrap.gloo").GlooTransport
    except ImportError as error:
        raise InitError(
            f"between hosts, hpcdl needs an MPI or PyTorch's Gloo, and here there is no Gloo "
            f"({error}). Install the extra hpcdl[gloo]. With TensorFlow or MXNet, torch's CPU "
            "build is enough"
        ) from None


def _form(
    bulletin: Bulletin, secret: bytes, names: list[str] | None, tuning: dict[str, int]
) -> Formed:
    rank, machine = bulletin.rank, socket.gethostname()
    own = {"machine": machine, "alias": settings.HOSTNAME.get()}
    decisions = {"salt": secrets.token_hex(8), "transport": settings.TRANSPORT.get(), **tuning}
    ranks = bulletin.gather({**own, **decisions} if rank == 0 else own)
    secret += ranks[0]["salt"].encode()
    nodes = [each["alias"] or each["machine"] for each in ranks]
    hosts = [each["alias"] or name for each, name in zip(ranks, names or nodes)]
    first_ranks = node_meeting.first_ranks(nodes, ranks[0]["transport"])
    with contextlib.ExitStack() as undo:
        network, links = None, {}
        if any(first_ranks):
            transport_type = _load_gloo()
            mesh = HostLinks(bulletin, first_ranks, hosts, secret)
            undo.callback(mesh.close)
            address = mesh.choose_address(len({each["machine"] for each in ranks}) == 1)
            transport = transport_type(bulletin, address, secret, mesh.close)
            undo.callback(transport.abort)
            links = {peer: undo.enter_context(s) for peer, s in mesh.take_side_channel().items()}
            mesh.watch(transport.fail)
            network = _core.Transport(transport)

        def check(_: int) -> bool:
            if names:  # a hub is done by now, and its ranks are leaving it
                bulletin.check()
            return False

        neighbours = [peer for peer, first in enumerate(first_ranks) if first == first_ranks[rank]]
        meeting = node_meeting.NodeMeeting(rank, neighbours, secret, check)
        near, memory, tuning = meeting.hold({name: ranks[0][name] for name in tuning})
        if driver_link.is_elastic():
            _old_links.extend(link.dup() for link in links.values())
        sockets = node_meeting.hand_over(near | links)
        engine = _core.Engine(rank, first_ranks, hosts, memory, network, sockets, **tuning)
        undo.pop_all()
    return Formed(engine, rank, hosts)


def _cut_old_links() -> None:
    """Or the last world's side channel would stay, to relay between hosts that are frozen."""
    while _old_links:
        with _old_links.pop() as link, contextlib.suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)


def _export_place(formed: Formed) -> None:
    for names, value in (
        (("HPCDL_RANK", "RANK", "HOROVOD_RANK"), formed.rank),
        (("HPCDL_SIZE", "WORLD_SIZE", "HOROVOD_SIZE"), len(formed.hosts)),
    ):
        os.environ.update({name: str(value) for name in names if name in os.environ})
