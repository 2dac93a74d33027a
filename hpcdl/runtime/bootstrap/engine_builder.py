"""Builds a rank's engine, by the same steps however the ranks reach each other."""

from __future__ import annotations

import abc
import contextlib
import secrets
import socket
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.control.messages import Decisions, RankInfo
from hpcdl.control.secondary_failure import Reporter
from hpcdl.runtime.bootstrap.node_meeting import Links, NodeMeeting
from hpcdl.runtime.mpi import THREAD_MULTIPLE
from hpcdl.runtime.session import Session


@dataclass(frozen=True)
class Layout:
    """Where the ranks are, and what rank 0 has decided for all. The lists are by rank."""

    rank: int
    hosts: list[str]
    first_ranks: list[int]
    """The first rank on each one's node. `HPCDL_HOSTNAME` can make one machine several nodes."""
    secret: bytes
    tuning: dict[str, int]
    machines: Sequence[str] = ()
    transport: str = "auto"
    mpi_collectives: str = "never"


class Bootstrap(abc.ABC):
    """A way in which the ranks reach each other before they have engines."""

    reporter = Reporter()
    mpi_thread_level: int | None = None
    mpi_network: _core.Transport | None = None
    links_reach_everyone = True

    def start(self, tuning: dict[str, int]) -> Session:
        """Collective."""
        layout = self.find_layout(tuning)
        rank, nodes = layout.rank, layout.first_ranks
        with contextlib.ExitStack() as undo:
            network, links = self.connect_nodes(layout, undo)
            neighbours = [peer for peer, first in enumerate(nodes) if first == nodes[rank]]
            meeting = NodeMeeting(rank, neighbours, layout.secret, self.check_peer)
            near, memory, tuning = meeting.hold(layout.tuning)
            if network and layout.transport == "mpi":  # also within a node
                nodes, memory = list(range(len(nodes))), _core.SharedFile()
            sockets = {peer: link.detach() for peer, link in (near | links).items()}
            network = network if any(nodes) else None
            engine = _core.Engine(
                rank, nodes, layout.hosts, memory, network, sockets, **tuning,
                mpi_ranges=settings.mpi_ranges(layout.mpi_collectives),
                forces_mpi=layout.mpi_collectives == "always",
                links_reach_everyone=self.links_reach_everyone,
            )  # fmt: skip
            undo.pop_all()
        return Session(engine, rank, layout.hosts, self.mpi_thread_level, self.mpi_network)

    @abc.abstractmethod
    def find_layout(self, tuning: dict[str, int]) -> Layout: ...

    def connect_nodes(
        self, layout: Layout, undo: contextlib.ExitStack
    ) -> tuple[_core.Transport | None, Links]:
        """The transport between nodes, and the side channel's links to other nodes."""
        return None, {}

    def check_peer(self, peer: int) -> None:  # noqa: B027
        """Raises if there is no point in waiting for this rank of the node."""


def gather_layout(
    rank: int,
    gather: Callable[[RankInfo], list[RankInfo]],
    tuning: dict[str, int],
    secret: bytes = b"",
    names: Sequence[str] = (),
    mpi_thread_level: int | None = None,
) -> Layout:
    """`secret` is what the ranks share already. `names` are the launcher's, for their hosts."""
    table = "never" if mpi_thread_level is None else settings.MPI_COLLECTIVES.get()
    proposal = Decisions(secrets.token_bytes(32), settings.TRANSPORT.get(), tuning, table)
    names_of_host = socket.gethostname(), settings.HOSTNAME.get()
    ranks = gather(
        RankInfo(*names_of_host, None if rank else proposal, mpi_thread_level == THREAD_MULTIPLE)
    )
    decided = ranks[0].decisions
    assert decided
    lacking = [peer for peer, each in enumerate(ranks) if not each.has_mpi_threads]
    if lacking and rank == 0 and table != "never":
        warnings.warn(
            f"HPCDL_MPI_COLLECTIVES needs MPI_THREAD_MULTIPLE, which rank {lacking[0]} lacks, so "
            "hpcdl's own algorithms run. With MVAPICH2, set MV2_ENABLE_AFFINITY=0; with mpi4py, "
            "leave mpi4py.rc.thread_level alone.",
            stacklevel=2,
        )
    nodes = [each.alias or each.machine for each in ranks]
    first_on: dict[str, int] = {}
    first_ranks = [first_on.setdefault(node, peer) for peer, node in enumerate(nodes)]
    if decided.transport == "shm" and len(first_on) > 1:
        raise InitError(f"the transport is shm, but the ranks are on {len(first_on)} nodes")
    return Layout(
        rank,
        [each.alias or name for each, name in zip(ranks, names or nodes)],
        first_ranks,
        secret + decided.salt,
        decided.tuning,
        [each.machine for each in ranks],
        decided.transport,
        "never" if lacking else decided.mpi_collectives,
    )
