"""What a user asks for, before anything is looked up."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.sites.schema import ACCELERATORS, FRAMEWORKS, Site
from hpcdl.common.wording import nearest

WARN_BEFORE_SECONDS = 180
MAX_RESTARTS = 20


@dataclass(frozen=True)
class JobRequest:
    """Fields that Slurm has an option for carry that option's name."""

    command: tuple[str, ...]
    directory: Path
    nodes: int | None = None
    """Stays None in a resolved job only if Slurm has to count them."""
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
    array: str | None = None
    dependency: str | None = None
    sbatch: tuple[str, ...] = ()
    requeue: bool = False
    warn_before: int = WARN_BEFORE_SECONDS
    max_restarts: int = MAX_RESTARTS
    site: str | None = None
    container: str | None = None
    launcher: str | None = None
    mpi_home: Path | None = None
    mpi_stack: str | None = None
    gdrcopy_lib: Path | None = None
    framework: str | None = None
    accelerator: str | None = None
    modules: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    run_number: int | None = None
    """Tells apart the runs within an allocation that exists already. None for a batch job."""
    elastic: bool = False
    min_nodes: int = 1


def with_site_defaults(request: JobRequest, site: Site) -> JobRequest:
    names = ["partition", "account", "qos", "constraint", "time", "mem", "gpus_per_node"]
    given = {option.lstrip("-").partition("=")[0] for option in request.sbatch}
    # Slurm refuses these together, so the user's way of asking replaces the profile's.
    if given & {"mem-per-cpu", "mem-per-gpu"}:
        names.remove("mem")
    asks_for_gpus = any(re.match(r"-*(gpus|gres=.*gpu)", option) for option in request.sbatch)
    if asks_for_gpus:
        names.remove("gpus_per_node")
    defaults: dict[str, Any] = {name: str(getattr(site, name)) or None for name in names}
    defaults["cpus_per_task"] = site.cpus_per_task or None
    partition = site.partitions.get(request.partition or site.partition)
    if partition and partition.gpus_per_node == 0:
        defaults["gpus_per_node"] = None
    elif partition and partition.gpus_per_node > 0 and site.gpu_request == "none":
        # Such a site gives out whole nodes.
        defaults["gpus_per_node"] = defaults.get("gpus_per_node") or str(partition.gpus_per_node)
    if request.run_number is not None:
        defaults = {}  # the allocation has settled all that
    missing = {name: value for name, value in defaults.items() if getattr(request, name) is None}
    return dataclasses.replace(request, **missing)


def with_module_defaults(
    request: JobRequest, site: Site, environment: Mapping[str, str], has_gpus: bool
) -> JobRequest:
    """Fills in from the variables that a module sets, and then from the profile."""

    def from_module(variable: str, choices: Sequence[str]) -> str:
        value = environment.get(variable, "").strip()
        if value and value not in choices:
            raise ClusterError(f"{variable} is {value!r}; {nearest(value, choices)}")
        return value

    framework = request.framework or from_module("HPCDL_FRAMEWORK", FRAMEWORKS)
    accelerator = request.accelerator or from_module("HPCDL_ACCELERATOR", ACCELERATORS)
    gdrcopy = request.gdrcopy_lib or environment.get("HPCDL_GDRCOPY_LIB") or site.gdrcopy_lib
    return dataclasses.replace(
        request,
        framework=framework or site.framework or "pytorch",
        accelerator=accelerator or ((site.accelerator or "cuda") if has_gpus else "cpu"),
        gdrcopy_lib=Path(gdrcopy).absolute() if gdrcopy else None,
    )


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
