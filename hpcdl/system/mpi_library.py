"""Finds the MPI library to load."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.system import ancestry
from hpcdl.system.loaded_libraries import find_loaded

# Open MPI, the MPICH ABI, MVAPICH 4, then the development link, Cray's name and Debian's.
LIBRARY_NAMES = (
    "libmpi.so.40",
    "libmpi.so.12",
    "libmpi.so.0",
    "libmpi.so",
    "libmpi_cray.so",
    "libmpich.so.12",
)
_LIBRARY_FOLDERS = ("lib64", "lib", "lib/release", f"lib/{sysconfig.get_config_var('MULTIARCH')}")
_LIBRARY_STEM = r"libmpi(ch|_cray|_gnu\w*|_intel|_nvidia|_amd)?"
_LAUNCHER_PROGRAMS = ("hydra_", "mpiexec", "mpirun", "mpispawn", "prte", "orte")


@dataclass(frozen=True)
class Found:
    path: str
    reason: str


def library_in(home: Path) -> Path | None:
    """The MPI library of the installation whose prefix is `home`."""
    candidates = (home / folder / name for folder in _LIBRARY_FOLDERS for name in LIBRARY_NAMES)
    return next((path for path in candidates if path.is_file()), None)


def find(site_home: str) -> Found | None:
    """`site_home` is the MPI that this build was made against, if any."""
    if loaded := find_loaded(_LIBRARY_STEM):
        return Found(loaded, "already loaded")
    if chosen := settings.MPI_LIBRARY.get():
        return Found(chosen, f"from {settings.MPI_LIBRARY.source()}")
    if home := settings.MPI_HOME.get():
        library = library_in(Path(home))
        if library is None:
            raise InitError(f"{settings.MPI_HOME.source()} is {home}, which has no lib/libmpi.so")
        return Found(str(library), f"from {settings.MPI_HOME.source()}")
    return next((Found(str(path), reason) for path, reason in _guesses(site_home) if path), None)


def find_with_launcher(site_home: str, home: Path | None = None) -> tuple[Path, Path | None] | None:
    """An mpiexec and the library for its ranks: that of `home`, or else what `find` chooses."""
    if home:
        library = library_in(home)
    else:
        found = find(site_home)
        library = Path(found.path) if found else None
    folders = [str(home / "bin")] if home else []
    if library:
        prefixes = (each.parent for each in library.parents if each.name in ("lib", "lib64"))
        folders += [str(prefix / "bin") for prefix in itertools.islice(prefixes, 1)]
    # Debian keeps both families in one folder.
    names = ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich") if library else ("mpiexec",)
    for folder in (*folders, *os.get_exec_path(), str(Path(sys.executable).parent)):
        for program in filter(None, (shutil.which(name, path=folder) for name in names)):
            own = _library_beside(Path(program))
            if not (library and own) or _is_open_mpi(own) == _is_open_mpi(library):
                return Path(program).absolute(), library or own
    return None


def _library_beside(program: Path) -> Path | None:
    program = program.resolve()
    debians_mpich = program.parent.parent / _LIBRARY_FOLDERS[-1] / "libmpich.so.12"
    if "hydra" in program.name and debians_mpich.is_file():
        return debians_mpich
    return library_in(program.parent.parent)


def _is_open_mpi(library: Path) -> bool:
    return library.resolve().name.startswith("libmpi.so.40")


def _guesses(site_home: str) -> Iterator[tuple[Path | None, str]]:
    if site_home:
        yield library_in(Path(site_home)), "chosen when hpcdl was built"
    for _, program in ancestry.programs():
        if program.name.startswith(_LAUNCHER_PROGRAMS):
            yield _library_beside(program), f"beside the launcher, {program.name}"
    for name in ("mpiexec", "mpirun_rsh", "mpicc"):
        if on_path := shutil.which(name):
            yield _library_beside(Path(on_path)), f"beside {name} on the PATH"
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        for name in LIBRARY_NAMES:
            if Path(folder, name).is_file():
                yield Path(folder, name), "on LD_LIBRARY_PATH"
