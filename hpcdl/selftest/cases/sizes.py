"""Sizes at which the algorithms change, or cut their data into pieces."""

from __future__ import annotations

import numpy as np

from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import WINDOW_BYTES, World, case

UNSHARDED_BYTES = 4 << 10


def check_all_collectives(world: World, count: int, dtype: str) -> None:
    api = world.api
    mine, parts = world.inputs((count,), dtype, count)
    total = np.sum(parts, 0)
    world.check(api.allreduce(mine, op=api.Sum), total, dtype, note="allreduce")
    my_share = reference.share(total, world.rank, world.size)
    world.check(api.reducescatter(mine, op=api.Sum), my_share, dtype, note="reducescatter")
    root = count % world.size
    world.check(api.broadcast(mine, root), parts[root], dtype, note="broadcast")
    uneven = [part[: count // (1 + rank % 3)] for rank, part in enumerate(parts)]
    gathered = api.allgather(mine[: len(uneven[world.rank])])
    world.check(gathered, np.concatenate(uneven), dtype, note="allgather")
    # Nearly everything goes to the next rank, so that one transfer is as large as the tensor.
    splits = np.roll(np.eye(world.size, dtype=int), 1, axis=1) * (count - world.size) + 1
    output, _ = api.alltoall(mine, splits[world.rank].tolist())
    world.check(output, reference.dealt(parts, splits, world.rank), dtype, note="alltoall")


def has_full_chunks(world: World) -> bool:
    """With tiny chunks, megabytes would take too long."""
    return world.chunk_bytes >= UNSHARDED_BYTES


@case()
def around_the_chunk(world: World) -> None:
    for edge in sorted({UNSHARDED_BYTES, world.chunk_bytes, world.chunk_bytes * world.size}):
        for step, dtype in [(-1, "float32"), (0, "float32"), (1, "float32"), (1, "int8")]:
            count = edge // np.dtype(dtype).itemsize + step
            check_all_collectives(world, max(count, world.size), dtype)


@case()
def elements_wider_than_their_share_of_a_chunk(world: World) -> None:
    check_all_collectives(world, world.chunk_bytes // 16 * 3 + 5, world.nearest("complex128"))


@case(ranks=3)
def an_alltoall_in_which_one_pair_has_all_the_data(world: World) -> None:
    for count in (1, 1000 * min(world.chunk_bytes, 100)):
        splits = np.zeros((world.size, world.size), int)
        splits[0, 1] = count
        mine, parts = world.inputs((count,))
        output, _ = world.api.alltoall(mine, splits[world.rank].tolist())
        world.check(output, reference.dealt(parts, splits, world.rank))
        world.check_usable()


@case(when=has_full_chunks)
def past_the_window(world: World) -> None:
    check_all_collectives(world, WINDOW_BYTES // 8 + 11, "float64")
    check_all_collectives(world, WINDOW_BYTES * 2 // 4 + 3, "int32")


@case(when=has_full_chunks)
def a_fused_group_past_the_window(world: World) -> None:
    counts = [1, WINDOW_BYTES // 4 - 1, 0, 3, WINDOW_BYTES // 4 + 5, 17]
    for dtype in ("float32", world.nearest("int16")):
        tensors, parts = zip(*(world.inputs((count,), dtype, count) for count in counts))
        for result, values in zip(world.api.grouped_allreduce(tensors, op=world.api.Sum), parts):
            world.check(result, sum(values), dtype)


@case(any_size=True)
def on_any_number_of_ranks(world: World) -> None:
    for count in (0, 1000, world.chunk_bytes * 8 // world.size):
        check_all_collectives(world, world.size + count, "float32")
