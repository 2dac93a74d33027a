"""Times the candidates for a setting. They take turns, each after an `init()` of its own."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Union

import torch

from ..plan import CHUNK_BYTES, FLOAT32_BYTES, FUSION_BYTES, Plan
from ..pytorch.allreduce import verify_sums
from ..pytorch.libraries import Hpcdl
from ..pytorch.models import model_and_batches
from ..pytorch.training import checked_trainers, step, verify_replicas
from ..records import append_record
from ..timing import Call, SingleCalls, Variant, time_interleaved

Workload = tuple[Union[Call, SingleCalls], Call]  # What is timed, and a check for afterwards


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)
    world = Hpcdl()
    world.init()
    plan.check_world(world.size, world.nodes)
    cases: list[tuple[str, int | str, Callable[[], Workload]]] = [
        *((CHUNK_BYTES, size, partial(_allreduce, size, world)) for size in plan.sizes_bytes),
        *((FUSION_BYTES, name, partial(_training, name, world, plan)) for name in plan.models),
    ]
    for variable, case, make in cases:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        seconds = _time_candidates(variable, make, world, plan)
        append_record(folder, world.rank, "tuning", case=case, variable=variable, trials=seconds)
    world.barrier()


def _time_candidates(
    variable: str, make: Callable[[], Workload], world: Hpcdl, plan: Plan
) -> dict[str, list[float]]:
    def restart(value: int) -> None:
        defaults = {name: str(values[0]) for name, values in plan.candidates.items()}
        os.environ.update({**defaults, variable: str(value)})
        world.barrier()
        world.close()
        world.init()

    def prepare(value: int) -> None:
        restart(value)
        call = work.call if isinstance(work, SingleCalls) else work
        call()  # Touches the new shared memory. An optimizer plans its buckets.
        call()  # Their first use fills the cache of operations.

    for value in plan.candidates[variable]:
        restart(value)
        work, verify = make()
    calls = {Variant(str(value), ""): work for value in plan.candidates[variable]}
    before = {str(value): partial(prepare, value) for value in plan.candidates[variable]}
    seconds = time_interleaved(calls, world, plan, before)
    verify()
    return {who.library: trials for who, trials in seconds.items()}


def _allreduce(size_bytes: int, world: Hpcdl) -> Workload:
    tensor = torch.empty(size_bytes // FLOAT32_BYTES)
    ((form, call),) = world.allreduce_forms(tensor).items()
    verify = partial(verify_sums, {Variant(world.name, form): call}, tensor, world)
    verify()
    return world.single_calls(call, tensor), verify


def _training(name: str, world: Hpcdl, plan: Plan) -> Workload:
    model, batches = model_and_batches(name, plan)
    trainers = checked_trainers(model, batches, [world], world)
    (trainer,) = trainers.values()
    return partial(step, trainer, batches[world.rank]), partial(verify_replicas, trainers, world)
