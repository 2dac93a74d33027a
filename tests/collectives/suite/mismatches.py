"""A disagreement raises on every rank, says who gave what, and leaves the runtime usable."""

import numpy as np
from harness import raises

import hpcdl
from hpcdl.selftest.cases.world import case


def check_mismatch(world, what, usual, odd, call):
    """The last rank calls with `odd`. Twice, since the second time both are in the cache."""
    others = "rank 0" if world.size == 2 else f"ranks 0-{world.last - 1}"
    phrases = (f"Mismatched {what}", f"{others} gave {usual}", f"rank {world.last} gave {odd}")
    for _ in range(2):
        with raises(hpcdl.MismatchError, *phrases):
            call(odd if world.rank == world.last else usual)
    call(usual)
    world.check_usable()


@case(ranks=2)
def shapes_and_dtypes(world):
    api = world.api
    for call in (api.allreduce, api.reducescatter, lambda mine: api.broadcast(mine, 0)):
        for odd in [(3, 2), (6,), (0, 3)]:
            check_mismatch(
                world, "shapes", (2, 3), odd, lambda shape, f=call: f(world.tensor(np.ones(shape)))
            )
    for call in (api.allreduce, api.allgather, api.alltoall):
        ones = np.ones(world.size)
        check_mismatch(
            world, "dtypes", "int32", "float32", lambda d, f=call, x=ones: f(world.tensor(x, d))
        )


@case(ranks=2)
def row_shapes(world):
    mine = world.tensor(np.ones((world.size, 3 if world.rank == world.last else 2)))
    for call in (world.api.allgather, world.api.alltoall):
        with raises(hpcdl.MismatchError, "'rows'", "(*, 2)", f"rank {world.last} gave (*, 3)"):
            call(mine, name="rows")
    world.check_usable()


@case(ranks=2)
def options(world):
    api, mine = world.api, world.tensor([1, 2])
    for what, usual, odd, call in [
        ("reduction ops", "Sum", "Average", lambda op: api.allreduce(mine, op=world.op(op))),
        ("prescale", 0.5, 0.25, lambda factor: api.allreduce(mine, prescale_factor=factor)),
        ("postscale", 0.3, 0.1 + 0.2, lambda factor: api.allreduce(mine, postscale_factor=factor)),
        ("root ranks", 0, 1, lambda root: api.broadcast(mine, root)),
        ("numbers of tensors", 2, 3, lambda count: api.grouped_allreduce([mine] * count)),
        ("operations", "allreduce", "allgather", lambda kind: getattr(api, kind)(mine)),
    ]:
        check_mismatch(world, what, usual, odd, call)


@case(ranks=3)
def every_rank_differs(world):
    with raises(hpcdl.MismatchError, *(f"rank {rank} gave ({rank},)" for rank in world.ranks)):
        world.api.allreduce(world.tensor(np.ones(world.rank)))
    world.check_usable()


@case(ranks=2)
def neighbours_in_the_same_round_are_unharmed(world):
    api = world.api
    mine, parts = world.inputs((4,))
    before = api.allreduce_async(mine, op=api.Sum)
    bad = api.grouped_allreduce_async([mine, world.tensor(np.ones(1 + (world.rank == 0)))])
    after = api.allreduce_async(mine, op=api.Sum)
    world.check_reduced(api.synchronize(after), parts)
    with raises(hpcdl.MismatchError, "shapes of tensor 1", "rank 0 gave (2,)"):
        api.synchronize(bad)
    world.check_reduced(api.synchronize(before), parts)


@case()
def meaningless_reductions_are_refused(world):
    with raises(ValueError, "bool cannot be averaged"):
        world.api.allreduce(world.tensor([1], "bool"))
    if "complex64" in world.front.dtypes:
        with raises(ValueError, "complex numbers have no Min"):
            world.api.allreduce(world.tensor([1], "complex64"), op=world.api.Min)
    with raises(ValueError, "finite"):
        world.api.allreduce(world.tensor([1]), prescale_factor=np.nan)
    with raises(ValueError, "op must be"):
        world.api.allreduce(world.tensor([1]), op=17)
    with raises(ValueError, "not both"):
        world.api.allreduce(world.tensor([1]), average=True, op=world.api.Sum)
    world.check_usable()
