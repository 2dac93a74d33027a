"""Times the candidates for a setting. They take turns, each after an `init()` of its own."""

from __future__ import annotations

import gc
import itertools
import os
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Union

import torch

from ..plan import CHUNK_BYTES, COLLECTIVES, FUSION_BYTES, MPI_COLLECTIVES, Plan
from ..pytorch.libraries import Hpcdl
from ..pytorch.models import model_and_batches
from ..pytorch.training import checked_trainers, step, verify_replicas
from ..records import append_record
from ..timing import FEWEST_TRIALS, Call, SingleCalls, calls_per_trial, run_trial
from .collectives import checked_collectives

Workload = tuple[Union[Call, SingleCalls], Call]  # What is timed, and a check for afterwards


def run_plan(plan: Plan, folder: Path) -> None:
    torch.set_num_threads(1)
    world = Hpcdl()
    world.init()
    plan.check_world(world.size, world.nodes)
    collective, training = partial(_collective, world), partial(_training, world, plan)
    cases: dict[str, tuple[Callable[..., Workload], list[tuple[Any, ...]]]] = {
        CHUNK_BYTES: (collective, [("allreduce", size) for size in plan.sizes_bytes]),
        FUSION_BYTES: (training, [(name,) for name in plan.models]),
        MPI_COLLECTIVES: (collective, [*itertools.product(COLLECTIVES, plan.part_sizes_bytes)]),
    }
    for variable in plan.candidates:
        gc.collect()  # Hooks keep the previous models alive in cycles.
        make, own = cases[variable]
        found = _time_candidates(variable, [partial(make, *case) for case in own], world, plan)
        for case, trials in zip(own, found):
            append_record(folder, world.rank, "tuning", case=case, variable=variable, trials=trials)
    world.barrier()


def _time_candidates(
    variable: str, makers: list[Callable[[], Workload]], world: Hpcdl, plan: Plan
) -> list[dict[str, list[float]]]:
    """All cases share each `init()`, which uses up one of MPI's few thousand communicators."""

    def restart(value: str) -> None:
        defaults = {name: values[0] for name, values in plan.candidates.items()}
        os.environ.update({**defaults, variable: value})
        world.barrier()
        world.close()
        world.init()

    values = plan.candidates[variable]
    for value in reversed(values):  # Each is checked, and the default comes last.
        restart(value)
        works, checks = zip(*(make() for make in makers))
    counts = [calls_per_trial(work, world, plan) for work in works]
    seconds: list[dict[str, list[float]]] = [{value: [] for value in values} for _ in works]
    same_on_every_rank, spent = random.Random(0), 0.0
    for number in range(1, plan.trials + 1):
        for value in same_on_every_rank.sample(values, len(values)):
            restart(value)
            for work, count, own in zip(works, counts, seconds):
                call = work.call if isinstance(work, SingleCalls) else work
                call()  # Touches the new shared memory. An optimizer plans its buckets.
                call()  # Their first use fills the cache of operations.
                elapsed, call_seconds = run_trial(work, count, world)
                own[value].append(call_seconds)
                spent += elapsed / len(works)
        if plan.case_seconds is not None and spent > plan.case_seconds and number >= FEWEST_TRIALS:
            break
    for check in checks:
        check()
    return seconds


def _collective(world: Hpcdl, kind: str, size_bytes: int) -> Workload:
    works, verify = checked_collectives(kind, size_bytes, [world], world)
    return next(iter(works.values())), verify  # A setting acts alike on all forms.


def _training(world: Hpcdl, plan: Plan, name: str) -> Workload:
    model, batches = model_and_batches(name, plan)
    trainers = checked_trainers(model, batches, [world], world)
    (trainer,) = trainers.values()
    return partial(step, trainer, batches[world.rank]), partial(verify_replicas, trainers, world)
