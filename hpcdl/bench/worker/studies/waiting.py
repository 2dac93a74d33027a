"""What it costs to wait: for the other ranks to start, and for one that is late."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ..pytorch.libraries import Library
from ..timing import World, WrongResultError

Result = TypeVar("Result")


def time_start(start: Callable[[], Result], world: World) -> tuple[Result, float]:
    """The time from the last rank's call to the last one's return. All must be on one host."""
    called = time.monotonic()
    result = start()
    last_call, last_return = world.maximum([called, time.monotonic()])
    return result, last_return - last_call


def core_shares(libraries: Sequence[Library], world: World, seconds: float) -> dict[str, float]:
    """The share of a core that the busiest rank uses while rank 0 keeps an allreduce waiting."""
    shares, tensor = {}, torch.empty(1)
    for library in libraries:
        call = next(iter(library.allreduce_forms(tensor).values()))
        call()
        tensor.fill_(1)
        world.barrier()
        started, used = time.perf_counter(), time.process_time()
        if world.rank == 0:
            time.sleep(seconds)
        call()
        share = (time.process_time() - used) / (time.perf_counter() - started)
        if tensor.item() != world.size:
            raise WrongResultError(f"{library.name} summed wrongly after a wait")
        (shares[library.name],) = world.maximum([share])
    return shares
