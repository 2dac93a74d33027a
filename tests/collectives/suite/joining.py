"""Ranks that run out of data."""

import itertools

import numpy as np
from harness import raises

import hpcdl
from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import case


@case()
def joined_ranks_change_no_result_and_the_last_is_returned(world):
    api = world.api
    for last in (world.last, 0, world.size // 2):
        # A rank takes one step more than the one before it, counting round from `last`.
        steps = [(rank - last - 1) % world.size for rank in world.ranks]
        for step in range(steps[world.rank]):
            for count, dtype, op in [
                (3, "float32", "Average"),
                (3000, "float16", "Sum"),
                (9, "int32", "Min"),
                (9, "int8", "Max"),
                (9, "float64", "Product"),
            ]:
                mine, parts = world.inputs((count,), dtype, step)
                parts = [part for rank, part in enumerate(parts) if step < steps[rank]]
                parts += [0 * parts[0]] * (world.size - len(parts)) * (op == "Average")
                world.check_reduced(api.allreduce(mine, op=world.op(op)), parts, dtype, op)
        assert api.join() == last
        world.check_usable()


@case(ranks=2)
def the_last_rank_gets_its_own_extremes_and_products(world):
    api = world.api
    for dtype in world.front.dtypes if world.rank == world.last else ():
        mine, parts = world.inputs((20,), dtype)
        for op in set(reference.ops_for(dtype)) - {"Average"}:
            world.check_reduced(api.allreduce(mine, op=world.op(op)), parts[-1:], dtype, op)
    for dtype in ("int32", "int64", "float32") if world.rank == world.last else ():
        mine = world.tensor([4, -6], dtype)
        for op, factor in itertools.product((api.Min, api.Max), (-0.5, 0, 3)):
            result = api.allreduce(mine, op=op, prescale_factor=factor)
            world.check(result, [4 * factor, -6 * factor], dtype)
        with raises(hpcdl.CollectiveError, "called join()", "prescale_factor"):
            api.allreduce(mine, op=api.Product, prescale_factor=2)
    api.join()


@case(ranks=2)
def named_and_grouped_allreduces_and_barriers_go_on(world):
    api = world.api
    if world.rank == world.last:
        mine = world.tensor([1, 2])
        for _ in range(3):
            world.check(api.allreduce(mine, name="again", op=api.Sum, prescale_factor=2), [2, 4])
        first, second = api.grouped_allreduce([mine, world.tensor(7, "int64")], op=api.Sum)
        world.check(first, [1, 2])
        world.check(second, 7, "int64")
        api.barrier()
    assert api.join() == world.last
    api.barrier()


@case(ranks=2)
def other_collectives_are_barred(world):
    api, mine = world.api, world.tensor(np.ones(world.size))
    if world.rank != 0:
        for call in (api.allgather, api.alltoall, api.reducescatter, lambda x: api.broadcast(x, 1)):
            with raises(hpcdl.CollectiveError, "rank 0 called join()"):
                call(mine)
        world.check(api.allreduce(mine, op=api.Sum), np.full(world.size, world.last))
    world.check_same_everywhere(np.array(api.join()))
    world.check(api.allgather(mine), np.ones(world.size**2))


@case(ranks=2)
def what_was_submitted_before_joining_counts(world):
    api = world.api
    mine, parts = world.inputs((4,))
    own = api.allreduce_async(mine, name=f"only {world.rank}", op=api.Sum)
    shared = api.allreduce_async(mine, name="shared", op=api.Sum)
    api.join()
    world.check(api.synchronize(own), parts[world.rank])
    world.check_reduced(api.synchronize(shared), parts)


@case(ranks=3)
def a_mismatch_among_the_rest_spares_the_joined(world):
    if world.rank != 0:
        with raises(hpcdl.MismatchError, "rank 1 gave (1,)", "rank 2 gave (2,)"):
            world.api.allreduce(world.tensor(np.ones(world.rank)))
    assert world.api.join() != 0
