"""Finds the MPI installation that a job will use."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.mpi_stacks import MpiStack, stack_of
from hpcdl.runtime.mpi_library import library_in


@dataclass(frozen=True)
class Mpi:
    home: Path
    library: Path
    stack: MpiStack

    @property
    def mpiexec(self) -> Path | None:
        path = self.home / "bin" / "mpiexec"
        return path if os.access(path, os.X_OK) else None


def find_mpi(home: Path | None, environment: Mapping[str, str]) -> Mpi | None:
    found = _locate(home, environment)
    return Mpi(*found, stack_of(found[1], environment)) if found else None


def _locate(home: Path | None, environment: Mapping[str, str]) -> tuple[Path, Path] | None:
    if home:
        return _named_home(home, "--mpi-home")
    if library := environment.get("HPCDL_MPI_LIBRARY"):
        return _named_library(Path(library).absolute())
    if named := environment.get("HPCDL_MPI_HOME"):
        return _named_home(Path(named), "HPCDL_MPI_HOME")
    for candidate in _likely_homes(environment):
        if found := library_in(candidate):
            return candidate, found
    return None


def _named_home(home: Path, source: str) -> tuple[Path, Path]:
    home = home.absolute()
    if not home.is_dir():
        raise ClusterError(f"{source} names {home}, which is not a directory")
    if library := library_in(home):
        return home, library
    advice = f"try {home.parent}" if library_in(home.parent) else "give the MPI's install prefix"
    raise ClusterError(f"{source} names {home}, which has no libmpi in lib or lib64; {advice}")


def _named_library(library: Path) -> tuple[Path, Path]:
    if not library.is_file():
        raise ClusterError(f"HPCDL_MPI_LIBRARY names {library}, which is not a file")
    library_folders = (folder for folder in library.parents if folder.name in ("lib", "lib64"))
    return next(library_folders, library.parent).parent, library


def _likely_homes(environment: Mapping[str, str]) -> Iterator[Path]:
    for variable in ("MV2_PATH", "MV2_HOME"):
        if home := environment.get(variable):
            yield Path(home).absolute()
    # An MPI built for srun alone has no mpiexec.
    for program in ("mpiexec", "mpicc"):
        if path := shutil.which(program, path=environment.get("PATH")):
            yield Path(path).absolute().parent.parent
            yield Path(path).resolve().parent.parent
