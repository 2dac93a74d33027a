"""Jobs that carry on without a lost node. hpcdl's own driver starts their ranks, without MPI."""

from __future__ import annotations

import sys

from hpcdl.cluster.errors import ClusterError
from hpcdl.cluster.request import JobRequest
from hpcdl.cluster.sites.schema import Site
from hpcdl.cluster.submit.directives import Shape
from hpcdl.cluster.submit.launchers import Launcher, Place

_PLACE = Place(["RANK"], ["WORLD_SIZE"], ["LOCAL_RANK"], ["LOCAL_WORLD_SIZE"])


def elastic_launcher(request: JobRequest, site: Site, shape: Shape) -> Launcher:
    _check(request, site)
    assert request.nodes is not None
    has_total = any(option.lstrip("-").startswith("ntasks=") for option in request.sbatch)
    if shape.ranks is None or has_total:
        raise ClusterError("--elastic needs equal nodes; give --ntasks-per-node alone")
    sizes = {
        "-np": request.nodes * shape.ranks,
        "--min-np": request.min_nodes * shape.ranks,
        "--slots-per-host": shape.ranks,
    }
    options = [str(word) for pair in sizes.items() for word in pair]
    return Launcher(
        "hpcdl run", "elastic", [sys.executable, "-m", "hpcdl", "run", *options], _PLACE
    )


def _check(request: JobRequest, site: Site) -> None:
    if request.nodes and request.min_nodes > request.nodes:
        raise ClusterError(f"--min-nodes {request.min_nodes} is more than -N {request.nodes}")
    for name in ("launcher", "mpi_home", "mpi_stack"):
        if getattr(request, name):
            raise ClusterError(
                f"--elastic does not go with --{name.replace('_', '-')}: an MPI job ends with its "
                "first lost rank, so hpcdl starts these ranks itself and connects them by Gloo"
            )
    if request.container is not None and site.container.srun_options:
        raise ClusterError(
            "this site starts containers through srun's options, which --elastic cannot use"
        )
