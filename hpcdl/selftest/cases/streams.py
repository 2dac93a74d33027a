"""Order among the program's streams, its allocator and hpcdl. A delay widens each race."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from hpcdl.selftest.cases.front_ends import TorchOnGpu
from hpcdl.selftest.cases.world import World, case

_COUNT = 50_000


def _late_input(world: World, seed: int) -> tuple[Any, list[Any]]:
    """A tensor that has its values only when the current stream has caught up."""
    front: Any = world.front
    world.check_usable()  # the first call waits for its input on the host
    values, parts = world.inputs((_COUNT,), seed=seed)
    mine = world.tensor(np.full(_COUNT, 99))
    front.delay()
    front.copy(mine, values)
    return mine, parts


@case(any_size=True)
def a_collective_follows_its_input(world: World) -> None:
    front: Any = world.front
    with front.side_stream():
        mine, parts = _late_input(world, 1)
        world.check(world.api.allreduce(mine, op=world.api.Sum), np.sum(parts, 0))


@case(any_size=True)
def another_stream_follows_the_result(world: World) -> None:
    front: Any = world.front
    mine, parts = _late_input(world, 2)
    handle = world.api.allreduce_async(mine, op=world.api.Sum)
    with front.side_stream():
        world.check(world.api.synchronize(handle), np.sum(parts, 0))


@case(any_size=True)
def memory_is_freed_and_used_again_between_calls(world: World) -> None:
    front: Any = world.front
    for seed in range(3):
        mine, parts = _late_input(world, seed)
        handle = world.api.allgather_async(mine[: _COUNT // world.size])
        del mine
        litter = [world.tensor(np.full(_COUNT, 99)) for _ in range(4)]
        expected = np.concatenate([part[: _COUNT // world.size] for part in parts])
        world.check(world.api.synchronize(handle), expected)
        del litter
        front.empty_cache()


@case(any_size=True)
def a_graph_capture_is_refused_and_not_spoiled(world: World) -> None:
    front: Any = world.front
    mine, parts = _late_input(world, 3)
    handle = world.api.allreduce_async(mine, op=world.api.Sum)
    with front.side_stream():
        other = world.tensor([1])
        with front.capturing():
            time.sleep(0.3)  # while hpcdl's threads work
            try:
                world.api.allreduce_(other)
            except ValueError as error:
                assert "GPU graph" in str(error), error
            else:
                raise AssertionError("a collective was captured")
    world.check(world.api.synchronize(handle), np.sum(parts, 0))


@case(any_size=True, when=lambda world: isinstance(world.front, TorchOnGpu))
def torchs_barrier_waits_for_the_gpu(world: World) -> None:
    import torch

    from hpcdl.selftest.cases.training import process_group

    with process_group():
        torch.distributed.all_reduce(world.tensor([1]))
        world.front.delay()
        caught_up = torch.cuda.current_stream().record_event()
        torch.distributed.barrier()
        assert caught_up.query(), "the GPU was still busy"
