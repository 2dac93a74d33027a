"""Finds the MPI library to load."""

from __future__ import annotations

from pathlib import Path

# Open MPI, the MPICH ABI, MVAPICH 4, then the development link and Cray's name.
LIBRARY_NAMES = ("libmpi.so.40", "libmpi.so.12", "libmpi.so.0", "libmpi.so", "libmpi_cray.so")
_LIBRARY_FOLDERS = ("lib64", "lib", "lib/release")


def library_in(home: Path) -> Path | None:
    """The MPI library of the installation whose prefix is `home`."""
    candidates = (home / folder / name for folder in _LIBRARY_FOLDERS for name in LIBRARY_NAMES)
    return next((path for path in candidates if path.is_file()), None)
