"""One rank's part in a benchmark."""

from __future__ import annotations

import gc
from pathlib import Path

import torch

from . import timing
from .allreduce import time_allreduce
from .collectives import time_collective
from .libraries import Gloo, Horovod, Hpcdl, HpcdlBackend, Library, Nccl
from .memory import init_and_measure_memory
from .mpi_library import Mpi4py
from .packing import time_packing
from .plan import COLLECTIVES, Plan
from .records import append_record
from .reductions import time_reductions
from .training import time_training


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)
    if plan.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no GPU")

    peers: list[Library] = [Mpi4py()] if Mpi4py.name in plan.libraries else []
    team = Hpcdl() if plan.libraries[0] == Hpcdl.name else Horovod()

    def record(kind: str, **fields: object) -> None:
        if team.rank == 0:
            append_record(folder, kind, **fields)

    if plan.sizes_bytes and plan.device == "cpu":
        record("memory", usage=init_and_measure_memory(team, max(plan.sizes_bytes)))
    else:
        team.init()
    if team.size != plan.ranks:
        raise RuntimeError(f"{plan.ranks} ranks were started, but {team.name} sees {team.size}")

    if plan.device == "cuda":
        torch.cuda.set_device(team.rank % torch.cuda.device_count())
        timing.wait_for_device = torch.cuda.synchronize

    for backend in (each for each in (Gloo, Nccl) if each.name in plan.libraries):
        if reason := backend.why_absent(team.size):
            record("absent", peer=backend.name, reason=reason)
        else:
            peers.append(backend(team.rank, team.size, folder))
    libraries = [team, *peers]
    for library in libraries:
        record("version", library=library.name, version=library.version)
    if HpcdlBackend.name in plan.libraries:
        libraries.append(HpcdlBackend(team.rank, team.size, folder))

    for size_bytes in plan.sizes_bytes:
        seconds = time_allreduce(size_bytes, libraries, team, plan)
        record("allreduce", case=size_bytes, timings=timing.fastest_forms(seconds))
    for size_bytes in plan.part_sizes_bytes:
        for kind in COLLECTIVES if "collectives" in plan.parts else ():
            seconds = time_collective(kind, size_bytes, libraries, team, plan)
            record(kind, case=size_bytes, timings=timing.fastest_forms(seconds))
        if "reductions" in plan.parts and isinstance(team, Hpcdl):
            seconds = time_reductions(size_bytes, team, plan)
            record("reductions", case=size_bytes, timings=timing.fastest_forms(seconds))
    for name in plan.models:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        seconds = time_training(name, libraries, team, plan)
        record("step", case=name, timings=timing.fastest_forms(seconds))
    if plan.device == "cuda":
        record("gpu", facts=time_packing(torch.device("cuda"), plan.trials))

    team.barrier()
    for library in reversed(libraries):
        library.close()
