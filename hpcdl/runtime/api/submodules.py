"""Horovod's submodules, such as `hvd.mpi_ops`, whose names hpcdl keeps in other modules."""

import sys


def add_submodules(package: str, originals: dict[str, str]) -> None:
    """Makes each loaded original an attribute of the package, and importable as `os.path` is."""
    for name, original in originals.items():
        parent, _, attribute = f"{package}.{name}".rpartition(".")
        sys.modules[f"{package}.{name}"] = sys.modules[original]
        setattr(sys.modules[parent], attribute, sys.modules[original])
