"""Reads the table of MPI stacks, and tells which one a library belongs to."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcdl.cluster.errors import ClusterError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SITE_FILE_VARIABLE = "HPCDL_MPI_STACKS"
_KEY_TYPES = {
    "title": str,
    "marker": str,
    "launchers": list,
    "srun_mpi": str,
    "mpiexec_options": list,
    "variables": dict,
}


@dataclass(frozen=True)
class MpiStack:
    title: str
    marker: str
    launchers: Sequence[str] = ("srun",)
    srun_mpi: str = ""
    mpiexec_options: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


def stack_of(library: Path, environment: Mapping[str, str]) -> MpiStack:
    # Searched rather than loaded: a login node may lack the GPU and network libraries it needs.
    contents = library.read_bytes()
    for stack in _stacks(environment.get(SITE_FILE_VARIABLE)):
        if stack.marker.encode() in contents:
            return stack
    raise ClusterError(f"no MPI stack matches {library}; add one in ${SITE_FILE_VARIABLE}")


def _stacks(site_file: str | None) -> list[MpiStack]:
    shipped = _read(Path(__file__).with_name("mpi_stacks.toml"))
    site = _read(Path(site_file)) if site_file else {}
    stacks = []
    for name in [*(name for name in site if name not in shipped), *shipped]:
        keys = {"title": name, **shipped.get(name, {}), **site.get(name, {})}
        if "marker" not in keys:
            raise ClusterError(f"{site_file}: the new stack [{name}] needs a marker")
        stacks.append(MpiStack(**keys))
    return stacks


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        tables: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        for name, table in tables.items():
            _check_table(name, table)
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot read the MPI stacks in {path}: {error}") from error
    return tables


def _check_table(name: str, table: object) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"{name} must be inside a table, such as [mpich]")
    for key, value in table.items():
        if key not in _KEY_TYPES:
            raise ValueError(f"[{name}] has the unknown key {key}; use {', '.join(_KEY_TYPES)}")
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, _KEY_TYPES[key]) or not all(isinstance(i, str) for i in items):
            shape = {str: "a string", list: "a list of strings", dict: "a table of strings"}
            raise ValueError(f"{name}.{key} must be {shape[_KEY_TYPES[key]]}")
    for variable in table.get("variables", ()):
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
            raise ValueError(f"{variable!r} in {name}.variables is not the name of a variable")
