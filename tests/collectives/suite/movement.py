"""The collectives that only move data, and the barrier."""

import numpy as np
from harness import FOLDER, NODES, announce, raises

from hpcdl.selftest.cases.world import case


@case()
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


@case()
def allgather_rows_may_change_under_one_name(world):
    for step in range(4):
        mine, parts = world.inputs(lambda rank, step=step: (rank * step, 2), seed=step)
        world.check(world.api.allgather(mine, name="rows"), np.concatenate(parts))


@case()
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


@case()
def barrier_waits_for_all(world):
    for round_ in range(3):
        announce(f"barrier.{round_}.{world.rank}")
        world.api.barrier()
        assert len(list(FOLDER.glob(f"event.barrier.{round_}.*"))) == world.size
