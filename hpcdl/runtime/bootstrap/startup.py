"""Chooses how the ranks reach each other, and builds this rank's engine."""

from __future__ import annotations

import json
import os
import secrets
import socket
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control import job_folder
from hpcdl.runtime import discovery, driver_link, mpi
from hpcdl.runtime.bootstrap import node_meeting
from hpcdl.runtime.session import Session
from hpcdl.runtime.transport import Transport
from hpcdl.system.mpi import find_for_process


def start(comm: Any, transport: Transport | None, launch: discovery.Launch | None) -> Session:
    if transport is not None:
        return _over_network(_core.Transport(transport), transport.rank, transport.size, None)

    launch = launch or discovery.discover(os.environ)
    if launch.launcher == "torchrun":
        discovery.check_torchrun(os.environ)
    elif launch.job_name is None and launch is not discovery.ALONE:
        discovery.check_mpiexec()
    communicator = comm if mpi.is_communicator(comm) else None
    # Before a rank outside `comm` is turned away, since MPI starts on all ranks or on none.
    level = mpi.start(launch) if communicator is not None or _needs_mpi(launch) else None
    chosen = [] if comm is None or communicator is not None else _rank_list(comm, launch)
    if level is not None:
        network = mpi.connect(communicator, chosen)
        return _over_network(network, network.rank, network.size, level)
    orders = driver_link.orders() if launch.launcher == "hpcdl run" else None
    if orders or not launch.on_one_node:
        return _without_mpi(launch, orders, chosen)
    if launch is discovery.ALONE and os.environ.get("SLURM_NTASKS", "1") != "1":
        warnings.warn(
            f"this Slurm job has {os.environ['SLURM_NTASKS']} tasks, but no launcher started this "
            "process, so it is a world of one. Put srun or mpiexec in front of the command.",
            stacklevel=3,
        )
    return _on_one_node(launch, chosen)


def _needs_mpi(launch: discovery.Launch) -> bool:
    if settings.TRANSPORT.get() == "mpi":
        return True
    if launch is discovery.ALONE:
        return mpi.mpi4py_has_peers()
    if launch.launcher != "srun" or launch.on_one_node:
        return launch.job_name is None
    return settings.TRANSPORT.get() != "gloo" and find_for_process() is not None


def _without_mpi(
    launch: discovery.Launch, orders: dict[str, bool] | None, chosen: list[int]
) -> Session:
    from hpcdl.runtime.bootstrap import over_store  # a job on one node starts without all that

    if chosen and chosen != list(range(launch.size or 1)):
        raise InitError("a list of ranks for comm needs MPI, or a job of fixed size on one node")
    if orders:
        formed = over_store.through_driver(orders, _tuning())
    else:
        formed = over_store.through_hub(launch, _tuning())
    world = driver_link.world() if driver_link.is_elastic() else None
    # Scripts choose their GPU by the local rank, so a newcomer must not get a survivor's.
    slots, report = world.slots if world else None, over_store.report_stop if orders else None
    return Session(formed.engine, formed.rank, formed.hosts, slots=slots, report_stop=report)


def _rank_list(comm: Any, launch: discovery.Launch) -> list[int]:
    if not isinstance(comm, Sequence) or not all(isinstance(rank, int) for rank in comm):
        raise InitError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    size = launch.size or max(comm, default=0) + 1
    if len(set(comm)) < len(comm) or not all(0 <= rank < size for rank in comm):
        raise InitError(f"comm must list ranks from 0 to {size - 1}, each once, not {comm!r}")
    if comm and launch.rank not in comm:
        raise InitError(f"rank {launch.rank} is not in comm={comm!r}, so it takes no part")
    return list(comm)


def _host() -> str:
    return settings.HOSTNAME.get() or socket.gethostname()


def _tuning() -> dict[str, int]:
    return {
        "chunk_bytes": settings.CHUNK_BYTES.get(),
        "fusion_bytes": settings.FUSION_BYTES.get(),
        "cache_capacity": settings.CACHE_CAPACITY.get(),
        **settings.stall_limits(),
    }


def _on_one_node(launch: discovery.Launch, chosen: list[int]) -> Session:
    launched = chosen or list(range(launch.size or 1))
    rank, size = launched.index(launch.rank), len(launched)
    secret = f"{launch.job_name} {launched}".encode()
    folder = None
    if launch.launcher == "hpcdl run" and job_folder.VARIABLE in os.environ:
        folder = job_folder.JobFolder(Path(os.environ[job_folder.VARIABLE]))
        secret += folder.secret()
        folder.clear_blame(launch.rank)

    def blame(culprit: int) -> None:
        if folder is not None and culprit != rank:
            folder.record_blame(launch.rank, launched[culprit])

    def has_exited(peer: int) -> bool:
        exited = folder is not None and folder.has_exited(launched[peer])
        if exited:
            blame(peer)
        return exited

    meeting = node_meeting.NodeMeeting(rank, range(size), secret, has_exited)
    links, memory, tuning = meeting.hold(_tuning())
    hosts = [_host()] * size
    if folder is not None and "HPCDL_HOSTS" in os.environ:
        # One machine under several names, which horovodrun counts as several hosts.
        names = os.environ["HPCDL_HOSTS"].split(",")
        hosts = [names[each] for each in launched]
    sockets = node_meeting.hand_over(links)
    engine = _core.Engine(rank, [0] * size, hosts, memory, None, sockets, **tuning)
    return Session(engine, rank, hosts, report_stop=lambda culprit, _: blame(culprit))


def _over_network(network: _core.Transport, rank: int, size: int, level: int | None) -> Session:
    def gather(mine: Any) -> list[Any]:
        return [
            json.loads(each) for each in network.allgather(rank, size, json.dumps(mine).encode())
        ]

    own = {"host": _host(), "machine": socket.gethostname()}
    decisions = {
        "secret": secrets.token_hex(32),
        "transport": settings.TRANSPORT.get(),
        "tuning": _tuning(),
    }
    ranks = gather({**own, **decisions} if rank == 0 else own)
    hosts = [each["host"] for each in ranks]
    secret, transport = ranks[0]["secret"].encode(), ranks[0]["transport"]
    node_of_rank = node_meeting.first_ranks(hosts, transport)

    neighbours = [peer for peer in range(size) if hosts[peer] == hosts[rank]]
    meeting = node_meeting.NodeMeeting(rank, neighbours, secret, lambda _: False)
    links, memory, tuning = meeting.hold(ranks[0]["tuning"])
    if any(node_of_rank):
        machines = [each["machine"] for each in ranks]
        links |= node_meeting.link_nodes(rank, node_of_rank, machines, secret, gather)
    if transport == "mpi":
        node_of_rank, memory = list(range(size)), _core.SharedFile()
    between_nodes = network if len(set(node_of_rank)) > 1 else None
    sockets = node_meeting.hand_over(links)
    engine = _core.Engine(rank, node_of_rank, hosts, memory, between_nodes, sockets, **tuning)
    return Session(engine, rank, hosts, level, None if level is None else network)
