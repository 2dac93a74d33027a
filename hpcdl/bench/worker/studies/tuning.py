"""Times the candidates for a setting. They take turns, each after an `init()` of its own."""

from __future__ import annotations

import gc
import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Union

import torch

from ..plan import CHUNK_BYTES, COLLECTIVES, FUSION_BYTES, MPI_COLLECTIVES, Plan
from ..pytorch.libraries import Hpcdl
from ..pytorch.models import model_and_batches
from ..pytorch.training import checked_trainers, step, verify_replicas
from ..records import append_record
from ..timing import Call, SingleCalls, Variant, time_interleaved
from .collectives import checked_collectives

Workload = tuple[Union[Call, SingleCalls], Call]  # What is timed, and a check for afterwards


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)
    world = Hpcdl()
    world.init()
    plan.check_world(world.size, world.nodes)
    collective, training = partial(_collective, world), partial(_training, world, plan)
    cases = [
        *((CHUNK_BYTES, collective, ("allreduce", size)) for size in plan.sizes_bytes),
        *((FUSION_BYTES, training, (name,)) for name in plan.models),
        *(
            (MPI_COLLECTIVES, collective, case)
            for case in itertools.product(COLLECTIVES, plan.part_sizes_bytes)
            if MPI_COLLECTIVES in plan.candidates
        ),
    ]
    for variable, make, case in cases:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        seconds = _time_candidates(variable, partial(make, *case), world, plan)
        append_record(folder, world.rank, "tuning", case=case, variable=variable, trials=seconds)
    world.barrier()


def _time_candidates(
    variable: str, make: Callable[[], Workload], world: Hpcdl, plan: Plan
) -> dict[str, list[float]]:
    def restart(value: str) -> None:
        defaults = {name: values[0] for name, values in plan.candidates.items()}
        os.environ.update({**defaults, variable: value})
        world.barrier()
        world.close()
        world.init()

    def prepare(value: str) -> None:
        restart(value)
        call = work.call if isinstance(work, SingleCalls) else work
        call()  # Touches the new shared memory. An optimizer plans its buckets.
        call()  # Their first use fills the cache of operations.

    for value in plan.candidates[variable]:
        restart(value)
        work, verify = make()
    calls = {Variant(value, ""): work for value in plan.candidates[variable]}
    before = {value: partial(prepare, value) for value in plan.candidates[variable]}
    seconds = time_interleaved(calls, world, plan, before)
    verify()
    return {who.library: trials for who, trials in seconds.items()}


def _collective(world: Hpcdl, kind: str, size_bytes: int) -> Workload:
    works, verify = checked_collectives(kind, size_bytes, [world], world)
    return next(iter(works.values())), verify  # A setting acts alike on all forms.


def _training(world: Hpcdl, plan: Plan, name: str) -> Workload:
    model, batches = model_and_batches(name, plan)
    trainers = checked_trainers(model, batches, [world], world)
    (trainer,) = trainers.values()
    return partial(step, trainer, batches[world.rank]), partial(verify_replicas, trainers, world)
