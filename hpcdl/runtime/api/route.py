"""Says at start-up how hpcdl's own data travels."""

from __future__ import annotations

import sys

from hpcdl.common import settings, start_line
from hpcdl.runtime import gpu, mpi, session


def announce(has_own_transport: bool) -> None:
    active = session.current()
    if settings.START_LINE.get() and active.rank == 0:
        nodes = len(set(active.hosts))
        route = ", ".join([*_cpu_route(active, nodes, has_own_transport), *_gpu_route()])
        start_line.say("hpcdl", route, len(active.hosts), nodes)


def _cpu_route(active: session.Session, nodes: int, has_own_transport: bool) -> list[str]:
    its_mpi = "" if active.mpi_network is None else mpi.load().name.replace(" Version:", "")
    if its_mpi and settings.TRANSPORT.get() == "mpi":
        return [f"{its_mpi} between all ranks"]
    if nodes == 1:
        return ["shared memory", "no MPI"]
    within = ["shared memory within nodes"] if len(active.hosts) > nodes else []
    if its_mpi:
        return [*within, f"{its_mpi} between nodes"]
    network = "the program's transport" if has_own_transport else "Gloo over TCP"
    return [*within, f"{network} between nodes", "no MPI"]


def _gpu_route() -> list[str]:
    if gpu.vendor():
        return [f"GPU route {settings.GPU_ROUTE.get()}"]
    build = getattr(sys.modules.get("torch"), "version", None)
    has_gpus = getattr(build, "cuda", None) or getattr(build, "hip", None)
    return ["any GPU tensors through the CPU"] if has_gpus else []
