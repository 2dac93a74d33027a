"""One rank's part in the PyTorch benchmarks."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from . import timing
from .plan import COLLECTIVES, Plan
from .pytorch.allreduce import time_allreduce
from .pytorch.libraries import Gloo, Horovod, HorovodStyle, Hpcdl, HpcdlBackend, Library, Nccl
from .pytorch.memory import init_and_measure_memory
from .pytorch.mpi4py_library import Mpi4py
from .pytorch.packing import time_packing
from .pytorch.training import time_training
from .records import append_record
from .studies.collectives import time_collective
from .studies.growth import memory_over_names, time_growth
from .studies.reductions import time_reductions
from .studies.timeline import time_timeline
from .studies.waiting import core_shares, time_start
from .timing import fastest_forms

Recorder = Callable[..., None]


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)
    if plan.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"torch {torch.__version__} sees no GPU")
    world = Hpcdl() if plan.libraries[0] == Hpcdl.name else Horovod()

    def record(kind: str, **fields: object) -> None:
        append_record(folder, world.rank, kind, **fields)  # The rank is known after `init()`.

    libraries = _start_libraries(world, plan, folder, record)
    for size_bytes in plan.sizes_bytes:
        seconds = time_allreduce(size_bytes, libraries, world, plan)
        record("allreduce", case=size_bytes, timings=fastest_forms(seconds))
    if "waiting" in plan.parts:
        wait = 0.1 if plan.quick else 1.0
        record("waiting", case=wait, core_share=core_shares(libraries, world, wait))
    if isinstance(world, Hpcdl):
        _measure_parts(libraries, world, plan, folder, record)
    for name in plan.models:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        seconds = time_training(name, libraries, world, plan)
        record("step", case=name, timings=fastest_forms(seconds))
    if plan.device == "cuda":
        record("gpu", facts=time_packing(torch.device("cuda"), plan.trials))

    world.barrier()
    for library in reversed(libraries):
        library.close()


def _start_libraries(
    world: HorovodStyle, plan: Plan, folder: Path, record: Recorder
) -> list[Library]:
    libraries: list[Library] = [world, Mpi4py()] if Mpi4py.name in plan.libraries else [world]
    start_seconds = {}
    if plan.sizes_bytes and plan.device == "cpu":
        record("memory", usage=init_and_measure_memory(world, max(plan.sizes_bytes)))
    else:
        _, start_seconds[world.name] = time_start(world.init, world)
    plan.check_world(world.size, world.nodes)

    if plan.device == "cuda":
        torch.cuda.set_device(world.hvd.local_rank() % torch.cuda.device_count())
        timing.wait_for_device = torch.cuda.synchronize

    for backend in (each for each in (Gloo, Nccl) if each.name in plan.libraries):
        if reason := backend.why_absent(world.hvd.local_size()):
            record("absent", peer=backend.name, reason=reason)
            continue
        start = partial(backend, world.rank, world.size, folder)
        peer, start_seconds[backend.name] = time_start(start, world)
        libraries.append(peer)
    for library in libraries:
        record("version", library=library.name, version=library.version)
    if "startup" in plan.parts:
        record("startup", case="init", seconds=start_seconds)
    if HpcdlBackend.name in plan.libraries:
        libraries.append(HpcdlBackend(world.rank, world.size, folder))
    return libraries


def _measure_parts(
    libraries: Sequence[Library], world: Hpcdl, plan: Plan, folder: Path, record: Recorder
) -> None:
    for size_bytes in plan.part_sizes_bytes:
        for kind in COLLECTIVES if "collectives" in plan.parts else ():
            seconds = time_collective(kind, size_bytes, libraries, world, plan)
            record("collective", collective=kind, case=size_bytes, timings=fastest_forms(seconds))
        if "reductions" in plan.parts:
            seconds = time_reductions(size_bytes, world, plan)
            record("reductions", case=size_bytes, timings=fastest_forms(seconds))
    if "timeline" in plan.parts:
        record("timeline", case="deep", timings=fastest_forms(time_timeline(world, plan, folder)))
    if "growth" in plan.parts:
        # First, since memory that the others have freed could hide a leak.
        record("names", case="memory", samples=memory_over_names(world, plan))
        for name, figures in time_growth(libraries, world, plan):
            record("growth", case=name, figures=figures)
