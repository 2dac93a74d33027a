"""A request resolved against this login node: all that the batch script needs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hpcdl.cluster import lmod
from hpcdl.cluster.directives import Directives, directives_for
from hpcdl.cluster.launchers import Launcher, launcher_for
from hpcdl.cluster.mpi import Mpi, find_mpi
from hpcdl.cluster.program import check_runnable
from hpcdl.cluster.python_environment import python_folder
from hpcdl.cluster.request import JobRequest


@dataclass(frozen=True)
class Job:
    request: JobRequest
    directives: Directives
    python_folder: Path | None
    mpi: Mpi | None
    launcher: Launcher

    @property
    def rank_variables(self) -> dict[str, str]:
        variables = {"PYTHONUNBUFFERED": "1", **self.launcher.rank_variables}
        if self.mpi:
            variables["HPCDL_MPI_HOME"] = str(self.mpi.home)
            # Set as well, or one left in the shell would beat --mpi-home.
            variables["HPCDL_MPI_LIBRARY"] = str(self.mpi.library)
            # A wheel of mpi4py would otherwise load whichever MPI it finds first.
            variables["MPI4PY_LIBMPI"] = str(self.mpi.library)
            variables.update(self.mpi.stack.variables)
        return {**variables, **self.request.variables}

    @property
    def warnings(self) -> list[str]:
        if self.request.nodes == 1 or self.mpi:
            return []
        return [
            "no MPI was found, and hpcdl.init() needs one between nodes: give --mpi-home DIR or "
            "load the MPI's module. A program that does not import hpcdl is not affected."
        ]


def resolve(request: JobRequest, shell: Mapping[str, str]) -> Job:
    """Raises ClusterError for a job that could not run. Asks nothing of Slurm."""
    directives = directives_for(request)
    with_modules = lmod.environment_with(request.modules, shell)
    python = python_folder(shell, with_modules)
    search_path = os.pathsep.join(
        str(path) for path in (python, *os.get_exec_path(with_modules)) if path
    )
    on_ranks = {**with_modules, "PATH": search_path, **request.variables}
    check_runnable(request.command, request.directory, on_ranks["PATH"])
    # The shell's PATH first: an MPI module that the user loaded beats an MPI beside Python.
    mpi = find_mpi(request.mpi_home, {**with_modules, **request.variables})
    mpi = mpi or find_mpi(None, on_ranks)
    return Job(request, directives, python, mpi, launcher_for(request, mpi))
