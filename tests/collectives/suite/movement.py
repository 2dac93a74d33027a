"""The collectives that only move data, and the barrier."""

import numpy as np
import reference
from harness import FOLDER, NODES, announce, raises
from world import case


@case
def places_follow_the_nodes(world):
    nodes, api = NODES or "a" * world.size, world.api
    seats = [nodes[:rank].count(node) for rank, node in enumerate(nodes)]
    seat = seats[world.rank]
    assert (api.size(), api.local_rank()) == (len(nodes), seat)
    assert api.local_size() == nodes.count(nodes[world.rank])
    assert api.cross_size() == seats.count(seat)
    assert api.is_homogeneous() == (len(set(map(nodes.count, nodes))) == 1)
    places = world.front.values(api.allgather(world.tensor([[seat, api.cross_rank()]], "int32")))
    assert sorted(cross for local, cross in places if local == seat) == [*range(api.cross_size())]


@case
def uneven_allgather_of_every_dtype(world):
    for seed, dtype in enumerate(world.front.dtypes):
        mine, parts = world.inputs(lambda rank, seed=seed: ((rank + seed) % 4, 3), dtype, seed)
        world.check(world.api.allgather(mine), np.concatenate(parts), dtype)


@case
def allgather_rows_may_change_under_one_name(world):
    for step in range(4):
        mine, parts = world.inputs(lambda rank, step=step: (rank * step, 2), seed=step)
        world.check(world.api.allgather(mine, name="rows"), np.concatenate(parts))


@case
def broadcast_of_every_dtype_from_every_root(world):
    for dtype in world.front.dtypes:
        mine, parts = world.inputs((5, 3), dtype)
        handles = [world.api.broadcast_async(mine, root) for root in world.ranks]
        for root, handle in enumerate(handles):
            world.check(world.api.synchronize(handle), parts[root], dtype)
        world.check(mine, parts[world.rank], dtype, note="the input")


@case
def alltoall_deals_evenly_without_splits(world):
    for dtype in world.front.dtypes:
        mine, parts = world.inputs(lambda rank: (world.size * (rank % 2 + 1), 3), dtype)
        splits = [[rank % 2 + 1] * world.size for rank in world.ranks]
        world.check(world.api.alltoall(mine), reference.dealt(parts, splits, world.rank), dtype)


@case
def alltoall_follows_splits_and_drops_spare_rows(world):
    splits = np.random.default_rng(0).integers(0, 4, (world.size, world.size))
    mine, parts = world.inputs(lambda rank: (splits[rank].sum() + rank, 2))
    own = splits[world.rank]
    for given in (own.tolist(), world.tensor(own, "int32"), world.tensor(own, "int64")):
        output, received = world.api.alltoall(mine, given)
        world.check(output, reference.dealt(parts, splits, world.rank))
        # They come back on the device of `given`, which for a list is the CPU.
        counts = received if hasattr(received, "tolist") else world.front.values(received)
        assert counts.tolist() == splits[:, world.rank].tolist()


@case
def bad_splits_and_roots_are_refused_locally(world):
    if world.rank == world.last:
        mine = world.tensor(np.ones(world.size + 1))
        for splits, phrase in [
            ([1] * (world.size + 1), "splits for"),
            ([], "splits"),
            ([3] * world.size, "add up to more"),
            ([-1] * world.size, "negative"),
            ([0.5] * world.size, "integer"),
            (1, "a number for each"),
        ]:
            with raises(ValueError, phrase):
                world.api.alltoall_async(mine, splits)
        if world.size > 1:
            with raises(ValueError, "do not divide"):
                world.api.alltoall(mine)
        for root in (-1, world.size, 2**40, 0.5):
            with raises(ValueError):
                world.api.broadcast(mine, root)
    world.check_usable()


@case
def barrier_waits_for_all(world):
    for round_ in range(3):
        announce(f"barrier.{round_}.{world.rank}")
        world.api.barrier()
        assert len(list(FOLDER.glob(f"event.barrier.{round_}.*"))) == world.size
