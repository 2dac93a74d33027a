"""Finds the MPI installation that a job will use."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.mpi_stacks import MpiStack, stack_named, stack_of
from hpcdl.system.mpi_library import library_in

NAMING_VARIABLES = ("HPCDL_MPI_LIBRARY", "HPCDL_MPI_HOME", "MV2_PATH", "MV2_HOME")
# An MPI built for srun alone has only the last.
_PROGRAMS = ("mpirun_rsh", "mpiexec", "mpicc")


@dataclass(frozen=True)
class Mpi:
    home: Path
    library: Path
    stack: MpiStack
    version: str

    @property
    def title(self) -> str:
        return f"{self.stack.title} {self.version}".strip()

    def program(self, name: str) -> Path | None:
        path = self.home / "bin" / name
        return path if os.access(path, os.X_OK) else None


def find_mpi(
    home: Path | None,
    environment: Mapping[str, str],
    stack: str = "",
    site_home: str = "",
    site_stack: str = "",
) -> Mpi | None:
    """`stack` is NAME or NAME/VERSION, and spares the detection of either."""
    found = _locate(home, environment, site_home)
    if found is None:
        return None
    # The profile's stack describes the profile's MPI, not one that a flag or a module has chosen.
    is_sites = found[0].resolve() == Path(site_home).resolve() if site_home else not home
    name, _, version = (stack or (site_stack if is_sites else "")).partition("/")
    home, library = found
    if name == "mvapich" and version.startswith(("2", "3")):
        name += version[0]  # these read other variables, and so are stacks of their own
    known = stack_named(name, environment) if name else stack_of(library, environment)
    return Mpi(home, library, known, version or _version(home, known))


def _version(home: Path, stack: MpiStack) -> str:
    header = home / "include" / "mpi.h"
    text = header.read_text(errors="replace") if header.is_file() else ""
    # Up to version 3, MVAPICH also defines the version of the MPICH that it is based on.
    for name in ("MVAPICH2?", "MPICH"):
        if defined := re.search(rf'#define +{name}_VERSION +"([^"]+)"', text):
            return defined[1]
    if not stack.folder_marker:
        return ""
    # As in /apps/mvapich2-gdr/intel/2021.3/2.3.7, or /opt/mvapich2/gdr/2.3.7/gnu8.
    in_path = re.search(r"mvapich.*?(?<![0-9.])([2-9]\.[0-9](?:\.[0-9]+)?)", str(home).lower())
    return in_path[1] if in_path else ""


def _locate(
    home: Path | None, environment: Mapping[str, str], site_home: str
) -> tuple[Path, Path] | None:
    if home:
        return _named_home(home, "--mpi-home")
    if library := environment.get("HPCDL_MPI_LIBRARY"):
        return _named_library(Path(library).absolute())
    if named := environment.get("HPCDL_MPI_HOME"):
        return _named_home(Path(named), "HPCDL_MPI_HOME")
    if site_home:
        return _named_home(Path(site_home), "the site profile's mpi_home")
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
    for folder, program in product(os.get_exec_path(environment), _PROGRAMS):
        if path := shutil.which(program, path=folder):
            yield Path(path).absolute().parent.parent
            yield Path(path).resolve().parent.parent
