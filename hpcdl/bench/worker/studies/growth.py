"""How time and memory grow with the work."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ..plan import COPY, FLOAT32_BYTES, NO_COMMUNICATION, TINY_ELEMENTS, TINY_TENSORS, Plan
from ..pytorch.allreduce import verify_sums
from ..pytorch.libraries import Hpcdl, Library, local_trainer
from ..pytorch.memory import resident_bytes
from ..pytorch.models import TinyTensors
from ..pytorch.training import checked_trainers, step, verify_replicas
from ..timing import Call, Variant, WrongResultError, time_interleaved

_BYTES = 32 << 20  # Past the caches already, which would otherwise flatter the smaller case
_OPERATIONS, _SAMPLES = 1_000_000, 10
_QUICK_DIVISOR = 100

Workload = tuple[dict[str, Call], Call]  # Each library's call, and a check for afterwards


def time_growth(
    libraries: Sequence[Library], world: Hpcdl, plan: Plan
) -> Iterator[tuple[str, dict[str, Any]]]:
    workloads: dict[str, tuple[int, Callable[[int], Workload]]] = {
        "optimizer": (TINY_TENSORS, partial(_optimizer, libraries, world)),
        "async": (TINY_TENSORS, partial(_async_calls, world)),
        "bytes": (_BYTES, partial(_one_tensor, world)),
    }
    for name, (amount, make) in workloads.items():
        small = amount // _QUICK_DIVISOR // 4 * 4 if plan.quick else amount
        made = {each: make(each) for each in (small, 10 * small)}
        # As libraries of their own, since `time_interleaved` drops a library's slower forms.
        calls = {
            Variant(f"{library} {each}", library): call
            for each, (of_library, _) in made.items()
            for library, call in of_library.items()
        }
        trials: dict[str, list[list[float]]] = {}
        for who, seconds in time_interleaved(calls, world, plan.shortened(3)).items():
            trials.setdefault(who.form, []).append(seconds)
        for _, verify in made.values():
            verify()
        seconds_of = {who: list(map(statistics.median, pair)) for who, pair in trials.items()}
        yield name, {"amounts": list(made), "seconds": seconds_of, "trials": trials}


def memory_over_names(world: Hpcdl, plan: Plan) -> dict[str, list[int]]:
    """Resident size along a run of operations that never repeat a name."""
    stride = _OPERATIONS // _SAMPLES // (_QUICK_DIVISOR if plan.quick else 1)
    tensor, resident = torch.empty(1), []
    value, of_ranks = tensor.numpy(), sum(range(world.size))
    for number in range(stride * _SAMPLES):
        value[0] = number % 1000 + world.rank
        world.hvd.allreduce_(tensor, name=f"loss of step {number}", op=world.hvd.Sum)
        if value[0] != number % 1000 * world.size + of_ranks:
            raise WrongResultError("hpcdl summed wrongly under a new name")
        if (number + 1) % stride == 0:
            resident.append(resident_bytes())
    return {
        "operations": [stride * (sample + 1) for sample in range(_SAMPLES)],
        "resident_bytes": list(map(int, world.maximum(resident))),
    }


def _optimizer(libraries: Sequence[Library], world: Hpcdl, count: int) -> Workload:
    torch.manual_seed(0)
    model, batches = TinyTensors(count), torch.randn(world.size, TINY_ELEMENTS)
    trainers = checked_trainers(model, batches, libraries, world)
    everyone = {who.library: trainer for who, trainer in trainers.items()}
    everyone[NO_COMMUNICATION] = local_trainer(model)
    calls: dict[str, Call] = {
        name: partial(step, trainer, batches[world.rank]) for name, trainer in everyone.items()
    }
    return calls, partial(verify_replicas, trainers, world)


def _async_calls(world: Hpcdl, count: int) -> Workload:
    hvd, whole = world.hvd, torch.zeros(count * TINY_ELEMENTS)
    # Reversed, or neighbours in memory would be fused without any work.
    named = [(f"tensor {n}", tensor) for n, tensor in enumerate(whole.chunk(count)[::-1])]

    def call() -> None:
        for handle in [hvd.allreduce_async_(each, name=name, op=hvd.Sum) for name, each in named]:
            hvd.synchronize(handle)

    sums = {Variant(world.name, "allreduce_async_"): call}
    return {world.name: call}, partial(verify_sums, sums, whole, world)


def _one_tensor(world: Hpcdl, size_bytes: int) -> Workload:
    tensor = torch.zeros(size_bytes // FLOAT32_BYTES)
    ((form, call),) = world.allreduce_forms(tensor).items()
    calls: dict[str, Call] = {
        world.name: call,
        COPY: partial(torch.empty_like(tensor).copy_, tensor),
    }
    return calls, partial(verify_sums, {Variant(world.name, form): call}, tensor, world)
