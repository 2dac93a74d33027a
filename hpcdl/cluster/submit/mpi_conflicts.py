"""Refuses a job that would be put together from two MPIs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.modules import lmod
from hpcdl.cluster.mpi import Mpi, identify
from hpcdl.cluster.sites.schema import Site
from hpcdl.cluster.submit.launchers import Launcher
from hpcdl.system.loaded_libraries import preloaded_mpis
from hpcdl.system.mpi import NAMING_VARIABLES, family, is_open_mpi_launcher, of_library, on_path


def check_modules_load_no_other(
    mpi: Mpi, modules: Sequence[str], environment: Mapping[str, str], site: Site
) -> None:
    """`environment` has the modules loaded. An MPI that nothing names is the last one loaded."""
    variable = next(filter(environment.get, NAMING_VARIABLES), None)
    if not (modules and (variable or site.mpi_home)):
        return
    folders = os.get_exec_path(environment)
    others = {
        folder: other
        for folder in folders
        # An MPI beside Python came with a conda environment, and is nobody's choice.
        if not shutil.which("python3", path=folder)
        and (other := on_path(folder))
        and not other.library.samefile(mpi.library)
    }
    if not others:
        return
    # The shell may have had it before, so this asks whether the modules bring it back.
    without = os.pathsep.join(folder for folder in folders if folder not in others)
    for folder in os.get_exec_path(
        lmod.environment_with(modules, {**environment, "PATH": without})
    ):
        if folder in others:
            other = identify(others[folder], environment)
            raise ClusterError(
                f"the job's modules ({', '.join(modules)}) load {other.title} in {other.home}, but "
                f"its MPI is {mpi.title} in {mpi.home}, named by {variable or 'the site profile'}; "
                "load modules of one MPI, or choose with --mpi-home DIR"
            )


def check_launcher_suits_library(
    launcher: Launcher, mpi: Mpi, variables: Mapping[str, str]
) -> None:
    """`variables` are those that the ranks get."""
    library = Path(variables.get("HPCDL_MPI_LIBRARY") or mpi.library)
    if library.resolve() != mpi.library.resolve():
        raise ClusterError(
            f"the job's MPI is {mpi.title} in {mpi.home}, but its ranks would get "
            f"HPCDL_MPI_LIBRARY={library}; give only that, or only --mpi-home"
        )
    is_open_mpi: dict[str, bool | None] = {
        f"LD_PRELOAD has {name}": of_library(name).is_open_mpi
        for name in preloaded_mpis(variables)
        if "/" in name and os.path.isfile(name)
    }
    program = shutil.which(launcher.command[0], path=variables.get("PATH"))
    if program and launcher.kind == "site" and Path(program).name.startswith("mpi"):
        is_open_mpi[f"its launcher is {program}"] = is_open_mpi_launcher(Path(program))
    for part, answer in is_open_mpi.items():
        if answer is not None and answer != mpi.is_open_mpi:
            raise ClusterError(
                f"the job's MPI is {mpi.title} in {mpi.home}, but {part}, which is "
                f"of {family(answer)}; take both from one MPI"
            )
