"""Spells the parts of a module's full name, with Spack's names for MPIs and compilers."""

from __future__ import annotations

import re

from hpcdl.cluster.mpi import Mpi

# Text in libmpi, the name, and the macros of mpi.h that may hold the version. Derivatives first.
_MPIS = (
    (rb"MVAPICH2-GDR|MV2_USE_GDRCOPY|MV2_USE_ROCM", "mvapich2-gdr", ["MVAPICH2_VERSION"]),
    (rb"MVAPICH2 Version", "mvapich2", ["MVAPICH2_VERSION"]),
    (rb"MVAPICH-Plus|MVP_ENABLE_GDRCOPY", "mvapich-plus", ["MVAPICH_VERSION", "MPICH_VERSION"]),
    (rb"MVAPICH Version", "mvapich", ["MVAPICH_VERSION", "MPICH_VERSION"]),
    (rb"Intel\(R\) MPI Library", "intel-oneapi-mpi", ["I_MPI_VERSION"]),
    (rb"CRAY MPICH", "cray-mpich", ["CRAY_MPICH_VERSION"]),
    (rb"ompi_mpi_comm_world", "openmpi", ["OMPI_(?:MAJOR|MINOR|RELEASE)_VERSION"]),
    (rb"MPICH Version", "mpich", ["MPICH_VERSION"]),
)
# By CMake's name.
_COMPILERS = {"GNU": "gcc", "Clang": "llvm", "IntelLLVM": "intel-oneapi-compilers"}


def mpi_part(mpi: Mpi | None) -> str:
    """As in `mvapich2-gdr-2.3.7`. Without a header, the version is left out."""
    if mpi is None:
        return "nompi"
    library = mpi.library.read_bytes()
    path = mpi.home / "include" / "mpi.h"
    header = path.read_text(errors="replace") if path.is_file() else ""
    for marker, name, macros in _MPIS:
        if re.search(marker, library):
            found = (re.findall(rf'#define\s+{macro}\s+"?(\d[\w.]*)', header) for macro in macros)
            return next((f"{name}-{'.'.join(numbers)}" for numbers in found if numbers), name)
    return "mpi"


def compiler_part(compiler: str) -> str:
    """`gcc12` for CMake's `GNU 12.2.0`."""
    name, _, version = compiler.partition(" ")
    return _COMPILERS.get(name, name.lower()) + version.partition(".")[0]


def accelerator_part(accelerator: str, toolkit_version: str) -> str:
    return accelerator + ".".join(toolkit_version.split(".")[:2])
