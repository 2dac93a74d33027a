"""One rank's part in a benchmark."""

from __future__ import annotations

import gc
from pathlib import Path

import torch

from .allreduce import time_allreduce
from .libraries import Gloo, Horovod, Hpcdl, Library, Mpi4py
from .memory import init_and_measure_memory
from .plan import MODELS, Plan
from .records import append_record
from .timing import fastest_forms
from .training import time_training


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)

    peers: list[Library] = [Mpi4py()] if Mpi4py.name in plan.libraries else []
    team = Hpcdl() if plan.libraries[0] == Hpcdl.name else Horovod()

    def record(kind: str, **fields: object) -> None:
        if team.rank == 0:
            append_record(folder, kind, **fields)

    if plan.sizes_bytes:
        record("memory", usage=init_and_measure_memory(team, max(plan.sizes_bytes)))
    else:
        team.init()
    if team.size != plan.ranks:
        raise RuntimeError(f"{plan.ranks} ranks were started, but {team.name} sees {team.size}")

    if Gloo.name in plan.libraries:
        if Gloo.is_built():
            peers.append(Gloo(team.rank, team.size, folder))
        else:
            record("absent", peer=Gloo.name, reason="this torch was built without Gloo")
    libraries = [team, *peers]
    for library in libraries:
        record("version", library=library.name, version=library.version)

    for size_bytes in plan.sizes_bytes:
        seconds = time_allreduce(size_bytes, libraries, team, plan)
        record("allreduce", case=size_bytes, timings=fastest_forms(seconds))
    for name in plan.models:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        seconds = time_training(MODELS[name], libraries, team, plan)
        record("step", case=name, timings=fastest_forms(seconds))

    team.barrier()
    for library in reversed(libraries):
        library.close()
