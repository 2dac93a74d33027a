"""Operations that only move data, and process sets that overlap."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import WINDOW_BYTES, World, case, mutable


@case()
def uneven_allgather_of_every_dtype(world: World) -> None:
    for seed, dtype in enumerate(world.front.dtypes):
        mine, parts = world.inputs(lambda rank, seed=seed: ((rank + seed) % 4, 3), dtype, seed)
        world.check(world.api.allgather(mine), np.concatenate(parts), dtype)


@case()
def broadcast_of_every_dtype_from_every_root(world: World) -> None:
    for dtype in world.front.dtypes:
        mine, parts = world.inputs((5, 3), dtype)
        handles = [world.api.broadcast_async(mine, root) for root in world.ranks]
        for root, handle in enumerate(handles):
            world.check(world.api.synchronize(handle), parts[root], dtype)
        world.check(mine, parts[world.rank], dtype, note="the input")


@case()
def alltoall_deals_evenly_without_splits(world: World) -> None:
    for dtype in world.front.dtypes:
        mine, parts = world.inputs(lambda rank: (world.size * (rank % 2 + 1), 3), dtype)
        splits = [[rank % 2 + 1] * world.size for rank in world.ranks]
        world.check(world.api.alltoall(mine), reference.dealt(parts, splits, world.rank), dtype)


@case()
def alltoall_follows_splits_and_drops_spare_rows(world: World) -> None:
    splits = np.random.default_rng(0).integers(0, 4, (world.size, world.size))
    mine, parts = world.inputs(lambda rank: (splits[rank].sum() + rank, 2))
    own = splits[world.rank]
    for given in (own.tolist(), world.tensor(own, "int32"), world.tensor(own, "int64")):
        output, received = world.api.alltoall(mine, given)
        world.check(output, reference.dealt(parts, splits, world.rank))
        # They come back on the device of `given`, which for a list is the CPU.
        counts = received if hasattr(received, "tolist") else world.front.values(received)
        assert counts.tolist() == splits[:, world.rank].tolist()


def receive(world: World, shape: Any, source: int, dtype: str = "float32", **options: Any) -> Any:
    return world.api.recv(world.tensor(np.zeros(shape), dtype), source, **options)


@case(ranks=2, when=mutable)
def around_the_ring(world: World) -> None:
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    kinds = [((3, 2), dtype) for dtype in world.front.dtypes]
    for shape, dtype in [*kinds, ((), "int64"), ((0,), "int8"), ((WINDOW_BYTES + 3,), "int8")]:
        mine, parts = world.inputs(shape, dtype)
        sent = world.api.send_async(mine, after)
        world.check(receive(world, shape, before, dtype), parts[before], dtype)
        world.api.synchronize(sent)


@case(ranks=3)
def a_triangle_of_sets_does_not_deadlock(world: World) -> None:
    api = world.api
    with world.process_sets([0, 1], [1, 2], [0, 2]) as sets:
        # Each rank starts with, and first waits for, the set that its partner takes second.
        own = [sets[world.rank], sets[world.rank - 1]] if world.rank < 3 else []
        for count in (1, 3 * world.chunk_bytes // 4):
            mine, parts = world.inputs((count,))
            handles = [api.allreduce_async(mine, name="x", op=api.Sum, process_set=s) for s in own]
            for pair, handle in zip(own, handles):
                world.check_reduced(api.synchronize(handle), [parts[rank] for rank in pair.ranks])
