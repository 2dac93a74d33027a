"""Finds how to start each library. Each function raises `BenchError` if its library is absent."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from hpcdl.bench.job import BenchError, Launcher, rank_environment
from hpcdl.runtime.mpi_library import library_in

# Every launcher then places ranks as `hpcdl run` does: unbound, however many, whoever asks.
_MPIEXEC_DEFAULTS = {
    "HYDRA_IFACE": "lo",
    "MV2_ENABLE_AFFINITY": "0",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

_MPI4PY_PROBE = """
from mpi4py import MPI
if MPI.COMM_WORLD.size != {ranks}:
    raise RuntimeError("mpi4py uses another MPI than this mpiexec's; pass --mpi-home")
"""

_HOROVOD_PROBE = """
import importlib.util, os
found = importlib.util.find_spec("horovod")
if not found or not found.origin or "hpcdl" + os.sep + "compat" in found.origin:
    raise ImportError("Horovod is not installed for this Python; pass --horovod-python")
"""


def hpcdl_run(ranks: int) -> Launcher:
    words = [sys.executable, "-m", "hpcdl", "run", "-np", str(ranks), sys.executable]
    return Launcher("hpcdl run", words, rank_environment())


def mpi4py_mpiexec(ranks: int, mpi_home: Path | None, links_folder: Path) -> Launcher:
    """`links_folder` must last as long as the launcher is used."""
    if not importlib.util.find_spec("mpi4py"):
        raise BenchError("mpi4py is not installed")
    mpiexec = _find_mpiexec(_bin(mpi_home), os.environ.get("PATH"), Path(sys.executable).parent)
    environment = _MPIEXEC_DEFAULTS | rank_environment()
    home = mpi_home or mpiexec.resolve().parents[1]
    if library := library_in(home):
        # mpi4py's wheels ask for these names, and MVAPICH 4 has neither. Links, unlike the whole
        # of lib/, cannot replace the C++ or OpenMP runtime under torch.
        name = "libmpi.so.40" if (home / "bin/ompi_info").exists() else "libmpi.so.12"
        (links_folder / name).symlink_to(library)
        search_path = filter(None, [str(links_folder), environment.get("LD_LIBRARY_PATH")])
        environment |= {
            "HPCDL_MPI_HOME": str(home),
            "LD_LIBRARY_PATH": os.pathsep.join(search_path),
            "MPI4PY_LIBMPI": str(library),
        }
    words = [str(mpiexec), "-n", str(ranks), sys.executable]
    launcher = Launcher(str(mpiexec), words, environment)
    launcher.probe(_MPI4PY_PROBE.format(ranks=ranks))
    return launcher


def horovod_mpiexec(ranks: int, python: Path | None, mpi_home: Path | None) -> Launcher:
    environment = _MPIEXEC_DEFAULTS | rank_environment()
    if python:  # These describe hpcdl's environment, not Horovod's.
        for name in ("PYTHONPATH", "PYTHONHOME"):
            environment.pop(name, None)
    python = python or Path(sys.executable)
    Launcher(str(python), [str(python)], environment).probe(_HOROVOD_PROBE)
    mpiexec = _find_mpiexec(python.parent, _bin(mpi_home), os.environ.get("PATH"))
    return Launcher(str(mpiexec), [str(mpiexec), "-n", str(ranks), str(python)], environment)


def _bin(home: Path | None) -> Path | None:
    return home / "bin" if home else None


def _find_mpiexec(*places: Path | str | None) -> Path:
    found = shutil.which("mpiexec", path=os.pathsep.join(str(place) for place in places if place))
    if not found:
        raise BenchError("no mpiexec on PATH; pass --mpi-home")
    return Path(found).absolute()
