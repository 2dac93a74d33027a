"""Spells the parts of a module's full name, with Spack's names for MPIs and compilers."""

from __future__ import annotations

import re

from hpcdl.cluster.mpi import Mpi

# By the stack's title. Any other is spelled like its title.
_MPIS = {"Open MPI": "openmpi", "Intel MPI": "intel-oneapi-mpi", "an unrecognised MPI": "mpi"}
# Where MPICH_VERSION is absent from mpi.h, or is only that of the MPICH underneath.
_VERSION_MACROS = {
    "MVAPICH2": "MVAPICH2_VERSION",
    "MVAPICH2-GDR": "MVAPICH2_VERSION",
    "Intel MPI": "I_MPI_VERSION",
    "Cray MPICH": "CRAY_MPICH_VERSION",
    "Open MPI": "OMPI_(?:MAJOR|MINOR|RELEASE)_VERSION",
}
# By CMake's name.
_COMPILERS = {"GNU": "gcc", "Clang": "llvm", "IntelLLVM": "intel-oneapi-compilers"}


def mpi_part(mpi: Mpi | None) -> str:
    """As in `mvapich2-gdr-2.3.7`."""
    if mpi is None:
        return "nompi"
    name, header = mpi.stack.title, mpi.home / "include" / "mpi.h"
    version = mpi.version
    if name in _VERSION_MACROS and header.is_file():
        pattern = rf'#define\s+{_VERSION_MACROS[name]}\s+"?(\d[\w.]*)'
        version = ".".join(re.findall(pattern, header.read_text(errors="replace")))
    return re.sub(r"[^\w.]+", "-", f"{_MPIS.get(name, name)} {version}".strip().lower())


def compiler_part(compiler: str) -> str:
    """`gcc12` for CMake's `GNU 12.2.0`."""
    name, _, version = compiler.partition(" ")
    return _COMPILERS.get(name, name.lower()) + version.partition(".")[0]
