"""The one runtime of this process, which all front ends share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpcdl import _core

NOT_INITIALIZED = "hpcdl has not been initialized, or has been shut down; call init() first"


@dataclass
class Session:
    """This rank's view of a running job."""

    engine: _core.Engine
    rank: int
    hosts: list[str]
    mpi_thread_level: int | None
    mpi_network: _core.Transport | None = None
    gpu: int | None = None


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    local_size: int
    cross_rank: int
    cross_size: int
    homogeneous: bool

    @staticmethod
    def of(rank: int, hosts: list[str], slots: Sequence[int] | None = None) -> Place:
        """`slots` are the local ranks. By default they count each host's ranks."""
        sizes = Counter(hosts)
        if slots is None:
            local_rank = hosts[:rank].count(hosts[rank])
            have_slot = {host for host, size in sizes.items() if size > local_rank}
        else:
            local_rank = slots[rank]
            have_slot = {host for host, slot in zip(hosts, slots) if slot == local_rank}
        cross_hosts = [host for host in sizes if host in have_slot]
        return Place(
            rank=rank,
            size=len(hosts),
            local_rank=local_rank,
            local_size=sizes[hosts[rank]],
            cross_rank=cross_hosts.index(hosts[rank]),
            cross_size=len(cross_hosts),
            homogeneous=len(set(sizes.values())) == 1,
        )


active: Session | None = None
place: Place | None = None
"""A forked child, such as a data loader's worker, keeps this but has no job."""


def current_place() -> Place:
    if place is None:
        raise ValueError(NOT_INITIALIZED)
    return place


def why_inactive() -> str:
    if place is None:
        return NOT_INITIALIZED
    return "hpcdl cannot communicate from a forked child, such as a data loader's worker"


def current() -> Session:
    if active is None:
        raise ValueError(why_inactive())
    return active
