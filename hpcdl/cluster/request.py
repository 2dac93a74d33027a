"""What a user asks for, before anything is looked up."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.cluster.errors import ClusterError


@dataclass(frozen=True)
class JobRequest:
    """Fields that Slurm has an option for carry that option's name."""

    command: tuple[str, ...]
    directory: Path
    nodes: int = 1
    ntasks_per_node: int | None = None
    gpus_per_node: str | None = None
    cpus_per_task: int | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    job_name: str | None = None
    output: str | None = None
    mem: str | None = None
    qos: str | None = None
    constraint: str | None = None
    sbatch: tuple[str, ...] = ()
    launcher: str | None = None
    mpi_home: Path | None = None
    modules: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


def parse_variables(assignments: Iterable[str]) -> dict[str, str]:
    variables = {}
    for assignment in assignments:
        match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", assignment, re.DOTALL)
        if not match:
            raise ClusterError(
                f"--env {assignment!r} is not NAME=VALUE with a name of letters, digits and "
                "underscores; exported variables reach the ranks without --env"
            )
        variables[match[1]] = match[2]
    return variables
