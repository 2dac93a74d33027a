"""Loads and starts MPI, and checks that it belongs to the launcher."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpcdl import _core
from hpcdl.common.errors import InitError
from hpcdl.runtime import slurm_pmi
from hpcdl.runtime.discovery import ALONE, Launch
from hpcdl.system.mpi import Installation, find_for_process

THREAD_SERIALIZED = 2
THREAD_MULTIPLE = 3
_VERSION_CLASH = re.compile(r"version .* not found")
_HOW_TO_CHOOSE = "load its module, or set HPCDL_MPI_HOME to its prefix"


@dataclass(frozen=True)
class Mpi:
    library: _core.MpiLibrary
    found: Installation

    @property
    def name(self) -> str:
        return " ".join(self.library.version.splitlines()[0].split(",")[0].split())


@functools.cache
def load() -> Mpi:
    found = find_for_process()
    if found is None:
        raise InitError(f"found no MPI library; {_HOW_TO_CHOOSE}")
    try:
        return Mpi(_open(str(found.library)), found)
    except InitError as error:
        cure = f"For another one, {_HOW_TO_CHOOSE}"
        if _VERSION_CLASH.search(str(error)):
            cure = f"Python loaded an older library first; start it with LD_PRELOAD={found.library}"
        raise InitError(f"cannot load MPI ({found.reason}): {error}. {cure}") from None


def _open(path: str) -> _core.MpiLibrary:
    try:
        return _core.MpiLibrary(path)
    except InitError as error:
        if "OPENSSL" not in str(error):
            raise
    # MVAPICH 4 links libcurl. The copy that conda ships with it needs a newer OpenSSL than a
    # system Python has loaded by now; the system's libcurl does not.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcurl.so.4")
    return _core.MpiLibrary(path)


def is_communicator(candidate: object) -> bool:
    mpi4py = sys.modules.get("mpi4py.MPI")
    return mpi4py is not None and isinstance(candidate, mpi4py.Comm)


def mpi4py_has_peers() -> bool:
    """True under a launcher that hpcdl does not know, but MPI does."""
    mpi4py = sys.modules.get("mpi4py.MPI")
    if mpi4py is None or not mpi4py.Is_initialized() or mpi4py.Is_finalized():
        return False
    return bool(mpi4py.COMM_WORLD.size > 1)


def start(launch: Launch) -> int:
    """Returns the thread level."""
    mpi = load()
    # Should mpi4py be imported later, it must not load another MPI.
    os.environ.setdefault("MPI4PY_LIBMPI", str(mpi.found.library))
    with slurm_pmi.shorter_values() if launch.launcher == "srun" else contextlib.nullcontext():
        level = mpi.library.start()
    rank, size = mpi.library.place_in_world()
    if launch is not ALONE and launch.size not in (None, size):
        raise InitError(_wrong_launcher(launch, mpi, size))
    if level < THREAD_SERIALIZED and rank == 0:
        warnings.warn(
            f"{mpi.name} allows calls from one thread only. hpcdl makes one call at a time, but "
            "asynchronous operations make them from a second thread. With MVAPICH2, set "
            "MV2_ENABLE_AFFINITY=0; with mpi4py, leave mpi4py.rc.thread_level alone.",
            stacklevel=2,
        )
    return level


def connect(communicator: Any | None, ranks: Sequence[int]) -> _core.MpiTransport:
    """On an mpi4py communicator, on some ranks of the world, or on all of it."""
    if communicator is not None and (not communicator or communicator.Is_inter()):
        raise InitError("comm is MPI.COMM_NULL or an intercommunicator")
    handle = None if communicator is None else communicator.py2f()
    return _core.MpiTransport(load().library, handle, ranks)


def abort_instead_of_finalize() -> None:
    """mpi4py's MPI_Finalize at exit would keep a failed rank waiting for the healthy ones."""
    if mpi4py_has_peers():
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def _wrong_launcher(launch: Launch, mpi: Mpi, mpi_size: int) -> str:
    if launch.launcher == "srun":
        plugin = "pmix" if mpi.library.is_open_mpi else "pmi2"
        cause = "srun's MPI plug-in does not suit this library"
        cure = f"Use `srun --mpi={plugin}` (`srun --mpi=list` shows the choices), or `hpcdl submit`"
    elif launch.job_name is not None:
        cause = "this launcher does not start MPI"
        cure = "Use mpiexec or srun, or do without HPCDL_TRANSPORT=mpi and an MPI communicator"
    else:
        cause = "the launcher and the library come from different MPIs"
        cure = f"Use this library's own mpiexec; or, for the launcher's MPI, {_HOW_TO_CHOOSE}"
    return (
        f"{launch.launcher} started {launch.size} ranks, but MPI says {mpi_size}: {cause}, so "
        f"each rank would train alone. The library is {mpi.name}, {mpi.found.library} "
        f"({mpi.found.reason}). {cure}."
    )
