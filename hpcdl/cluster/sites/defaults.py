"""Fills in what a request leaves open, from the site profile and the loaded hpcdl module."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.request import ACCELERATORS, FRAMEWORKS, JobRequest
from hpcdl.cluster.sites.schema import Site
from hpcdl.common.wording import nearest


def with_site_defaults(request: JobRequest, site: Site) -> JobRequest:
    if not request.is_batch:
        return request  # the allocation has settled all that
    defaults = site.option_defaults()
    given = {option.lstrip("-").partition("=")[0] for option in request.sbatch}
    # Slurm refuses these together, so the user's way of asking replaces the profile's.
    if given & {"mem-per-cpu", "mem-per-gpu"}:
        defaults.pop("mem", None)
    if any(re.match(r"-*(gpus|gres=.*gpu)", option) for option in request.sbatch):
        defaults.pop("gpus_per_node", None)
    partition = site.partitions.get(request.partition or defaults.get("partition", ""))
    if partition and partition.gpus_per_node == 0:
        defaults.pop("gpus_per_node", None)
    elif partition and partition.gpus_per_node > 0 and site.gpu_request == "none":
        # Such a site gives out whole nodes.
        defaults.setdefault("gpus_per_node", str(partition.gpus_per_node))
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
