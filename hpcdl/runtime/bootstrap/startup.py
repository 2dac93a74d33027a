"""Chooses how the ranks reach each other, and starts this rank's session."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import Any

from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.runtime import discovery, driver_link, mpi, session
from hpcdl.runtime.bootstrap.engine_builder import Bootstrap
from hpcdl.runtime.bootstrap.one_node import OneNode
from hpcdl.runtime.bootstrap.over_mpi import OverTransport
from hpcdl.runtime.transport import Transport
from hpcdl.system.mpi import find_for_process


def start(comm: Any, transport: Transport | None, launch: discovery.Launch | None) -> None:
    if transport is None:
        bootstrap = _choose(comm, launch)
    else:
        bootstrap = OverTransport(_core.Transport(transport), transport.rank, transport.size, None)
    bootstrap.reporter.withdraw()
    session.state.report_stop = bootstrap.reporter.report
    session.begin(bootstrap.start(_tuning()))


def _choose(comm: Any, launch: discovery.Launch | None) -> Bootstrap:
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
        return OverTransport(network, network.rank, network.size, level)
    configuration = driver_link.configuration() if launch.launcher == "hpcdl run" else None
    if configuration or not launch.on_one_node:
        from hpcdl.runtime.bootstrap import over_store  # a job on one node starts without all that

        if chosen and chosen != list(range(launch.size or 1)):
            raise InitError(
                "a list of ranks for comm needs MPI, or a job of fixed size on one node"
            )
        if configuration:
            return over_store.ThroughDriver(configuration)
        return over_store.ThroughRendezvousServer(launch)
    if launch is discovery.ALONE and os.environ.get("SLURM_NTASKS", "1") != "1":
        warnings.warn(
            f"this Slurm job has {os.environ['SLURM_NTASKS']} tasks, but no launcher started this "
            "process, so it is a world of one. Put srun or mpiexec in front of the command.",
            stacklevel=4,
        )
    return OneNode(launch, chosen)


def _needs_mpi(launch: discovery.Launch) -> bool:
    if settings.TRANSPORT.get() == "mpi":
        return True
    if launch is discovery.ALONE:
        return mpi.mpi4py_has_peers()
    if launch.launcher != "srun" or launch.on_one_node:
        return launch.job_name is None
    return settings.TRANSPORT.get() != "gloo" and find_for_process() is not None


def _rank_list(comm: Any, launch: discovery.Launch) -> list[int]:
    if not isinstance(comm, Sequence) or not all(isinstance(rank, int) for rank in comm):
        raise InitError(f"comm must be a list of ranks or an mpi4py communicator, not {comm!r}")
    size = launch.size or max(comm, default=0) + 1
    if len(set(comm)) < len(comm) or not all(0 <= rank < size for rank in comm):
        raise InitError(f"comm must list ranks from 0 to {size - 1}, each once, not {comm!r}")
    if comm and launch.rank not in comm:
        raise InitError(f"rank {launch.rank} is not in comm={comm!r}, so it takes no part")
    return list(comm)


def _tuning() -> dict[str, int]:
    return {
        "chunk_bytes": settings.CHUNK_BYTES.get(),
        "cache_capacity": settings.CACHE_CAPACITY.get(),
        **settings.stall_limits(),
    }
