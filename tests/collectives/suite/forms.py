"""Asynchronous, in-place and grouped calls, and tensors of awkward shape or layout."""

import gc

import numpy as np
from harness import raises, wait_until

import hpcdl
from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import case, mutable

GROUP = [((3, 2), "float32"), ((0,), "int32"), ((700,), "float16"), ((7,), "float32")]


def group_inputs(world):
    return zip(*(world.inputs(*member, seed) for seed, member in enumerate(GROUP)))


def both_ways(world, name, *arguments, **options):
    """The results of the blocking and the asynchronous form."""
    yield getattr(world.api, name)(*arguments, **options)
    yield world.api.synchronize(getattr(world.api, f"{name}_async")(*arguments, **options))


@case()
def handles_can_be_polled_and_finished_in_any_order(world):
    api = world.api
    mine, parts = world.inputs((world.size, 2))
    reduced, gathered = api.allreduce_async(mine, op=api.Sum), api.allgather_async(mine)
    dealt, scattered = api.alltoall_async(mine), api.reducescatter_async(mine, op=api.Sum)
    wait_until(lambda: api.poll(scattered))
    world.check(api.synchronize(scattered), sum(parts)[world.rank][None])
    world.check(api.synchronize(dealt)[0], [part[world.rank] for part in parts])
    world.check(api.synchronize(gathered), np.concatenate(parts))
    world.check_reduced(api.synchronize(reduced), parts)
    with raises(ValueError, "not a handle"):
        api.poll(reduced)


@case(ranks=2)
def a_pending_operation_keeps_its_input_alive(world):
    if world.rank != 0:
        world.api.barrier()
    handle = world.api.allreduce_async(world.tensor(np.ones(3000)), op=world.api.Sum)
    gc.collect(0)
    litter = [world.tensor(np.full(3000, 9)) for _ in range(8)]
    if world.rank == 0:
        world.api.barrier()
    world.check(world.api.synchronize(handle), np.full(3000, world.size))
    world.check(litter[0], np.full(3000, 9))


@case(when=mutable)
def in_place_forms_return_their_argument(world):
    api = world.api
    for blocking, asynchronous, options, expected in [
        (api.allreduce_, api.allreduce_async_, {"op": api.Sum}, sum),
        (api.broadcast_, api.broadcast_async_, {"root_rank": world.last}, lambda parts: parts[-1]),
    ]:
        for shape in [(), (0, 2), (6,), (5000,)]:
            (first, parts), (second, _) = world.inputs(shape), world.inputs(shape)
            assert blocking(first, **options) is first
            assert api.synchronize(asynchronous(second, **options)) is second
            world.check(first, expected(parts))
            world.check(second, expected(parts))


@case()
def groups_mix_shapes_and_dtypes(world):
    tensors, parts = group_inputs(world)
    for name, options, expected in [
        ("grouped_allreduce", {"op": world.api.Sum}, sum),
        ("grouped_allgather", {}, np.concatenate),
        (
            "grouped_reducescatter",
            {"op": world.api.Sum},
            lambda parts: reference.share(sum(parts), world.rank, world.size),
        ),
    ]:
        for results in both_ways(world, name, tensors, **options):
            assert len(results) == len(GROUP)
            for result, values, (_, dtype) in zip(results, parts, GROUP):
                world.check(result, expected(values), dtype, note=name)


@case(when=mutable)
def groups_in_place(world):
    api = world.api
    (first, parts), (second, _) = group_inputs(world), group_inputs(world)
    api.grouped_allreduce_(first, op=api.Max)
    api.synchronize(api.grouped_allreduce_async_(second, op=api.Max))
    for tensors in (first, second):
        for tensor, values, (_, dtype) in zip(tensors, parts, GROUP):
            world.check_reduced(tensor, values, dtype, "Max")


@case(when=mutable)
def a_tensor_cannot_be_twice_in_a_group_in_place(world):
    mine, parts = world.inputs((5,))
    for other in (mine, mine[3:]):
        with raises(ValueError):
            world.api.grouped_allreduce_([mine, other], op=world.api.Sum)
    for result in world.api.grouped_allreduce([mine, mine], op=world.api.Sum):
        world.check_reduced(result, parts)


@case()
def an_empty_group_gives_an_empty_result(world):
    for name in ("grouped_allreduce", "grouped_allgather", "grouped_reducescatter"):
        assert [len(results) for results in both_ways(world, name, [])] == [0, 0]


@case()
def empty_tensors(world):
    api = world.api
    for shape in [(0,), (0, 3), (world.size, 0), (world.size * 2, 0, 2)]:
        mine, parts = world.inputs(shape)
        world.check(api.allreduce(mine), parts[0])
        world.check(api.broadcast(mine, world.last), parts[0])
        world.check(api.allgather(mine), np.concatenate(parts))
        world.check(api.alltoall(mine), parts[0])
        world.check(api.reducescatter(mine), reference.share(parts[0], world.rank, world.size))


@case()
def tensors_without_dimensions(world):
    api, mine = world.api, world.tensor(world.rank + 1)
    world.check(api.allreduce(mine, op=api.Max), world.size)
    world.check(api.broadcast(mine, world.last), world.size)
    with raises(hpcdl.CollectiveError, "0-d"):
        api.allgather(mine)
    for refuses in (api.alltoall, api.reducescatter):
        with raises(ValueError, "0-d"):
            refuses(mine)
    world.check_usable()


def layouts(world, dtype):
    """Ranks take the layouts in different orders, since layout is no part of an operation."""
    _, parts = world.inputs((world.size * 2, 3), dtype)
    tensors = world.front.strided(parts[world.rank], dtype)
    return [(tensors[(at + world.rank) % len(tensors)], parts) for at in range(len(tensors))]


@case()
def non_contiguous_and_byte_swapped_inputs(world):
    api, rows = world.api, slice(2 * world.rank, 2 * world.rank + 2)
    for dtype in map(world.nearest, ("int16", "complex64")):
        for mine, parts in layouts(world, dtype):
            world.check(api.allreduce(mine, op=api.Sum), sum(parts), dtype)
            world.check(api.broadcast(mine, world.last), parts[-1], dtype)
            world.check(api.allgather(mine), np.concatenate(parts), dtype)
            world.check(api.alltoall(mine), np.concatenate([part[rows] for part in parts]), dtype)
            world.check(api.reducescatter(mine, op=api.Sum), sum(parts)[rows], dtype)


@case(when=mutable)
def non_contiguous_and_byte_swapped_in_place(world):
    api, dtype = world.api, world.nearest("complex64")
    for mine, parts in layouts(world, dtype):
        handle = api.allreduce_async_(mine, op=api.Sum)
        wait_until(lambda handle=handle: api.poll(handle))
        world.check(mine, sum(parts), dtype, note="after poll")
        assert api.synchronize(handle) is mine
    for mine, parts in layouts(world, "float64"):
        assert api.broadcast_(mine, world.last) is mine
        world.check(mine, parts[-1], "float64")
