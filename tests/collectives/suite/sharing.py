"""Operations that share memory, and handles that are dropped."""

import pickle
import weakref

import numpy as np
from front_ends import NumPy, Torch
from harness import raises, wait_until

from hpcdl.selftest.cases.world import case, mutable


def has_views(world):
    return type(world.front) in (NumPy, Torch)


@case(when=mutable)
def a_tensor_in_use_is_refused_whatever_the_timing(world):
    api = world.api
    mine, parts = world.inputs((world.size, 3))
    handle = api.allreduce_async_(mine, op=api.Sum, name="first")
    world.check_usable()  # by now it has run, which must not matter
    calls = [api.allreduce_async_, api.allreduce_, api.allreduce, api.allgather, api.alltoall]
    calls += [api.allgather_async, api.alltoall_async, api.reducescatter]
    calls += [lambda x: api.grouped_allreduce_async_([x]), lambda x: api.broadcast_async_(x, 0)]
    calls += [lambda x: api.send_async(x, 0), lambda x: api.recv_async(x, 0)]
    for call in calls:
        with raises(ValueError, "pending allreduce 'first' share memory"):
            call(mine)
    world.check_reduced(api.synchronize(handle), parts)

    readers = [api.allreduce_async(mine, op=api.Max), api.allgather_async(mine)]
    with raises(ValueError, "share memory"):
        api.broadcast_(mine, 0)
    wait_until(lambda: all(map(api.poll, readers)))
    world.check(api.allreduce_(mine, op=api.Sum), world.size * sum(parts))


@case(when=has_views)
def views_are_refused_only_if_they_share_a_byte(world):
    api, random = world.api, np.random.default_rng(0)
    whole, numbers = world.tensor(np.zeros((6, 8))), np.arange(48).reshape(6, 8)
    for _ in range(60):
        first, second = (
            tuple(slice(*random.integers((0, 3, 1), (5, 9, 4)).tolist()) for _ in "xy")
            for _ in "ab"
        )
        handle = api.allreduce_async_(whole[first])
        if np.intersect1d(numbers[first], numbers[second]).size:
            with raises(ValueError, "share memory"):
                api.allreduce(whole[second].T)
        else:
            api.allreduce_(whole[second].T)
        api.synchronize(handle)


@case(ranks=2, when=mutable)
def a_receive_claims_its_tensor_and_a_refusal_on_one_rank_submits_nothing(world):
    api = world.api
    mine = world.tensor([world.rank])
    if world.rank == 0:
        handle = api.recv_async(mine, 1)
        with raises(ValueError, "pending recv from rank 1"):
            api.allreduce(mine)
    world.check_usable()
    api.send(mine, 0) if world.rank == 1 else None
    if world.rank == 0:
        world.check(api.synchronize(handle), [1])


@case(ranks=2, when=mutable)
def tied_weights_may_be_broadcast_twice_from_one_root(world):
    mine, parts = world.inputs((5,))
    handles = [world.api.broadcast_async_(mine, 1) for _ in range(2)]
    with raises(ValueError, "share memory"):
        world.api.broadcast_async_(mine, 0)
    # The second may still be writing when the first is done.
    for result in [world.api.synchronize(handle) for handle in handles]:
        world.check(result, parts[1])


@case(when=has_views)
def dropped_handles_free_their_tensors_and_names(world):
    api = world.api
    calls = [
        api.allreduce_async,
        api.allreduce_async_,
        api.allgather_async,
        api.reducescatter_async,
    ]
    calls += [api.alltoall_async, lambda x, name: api.broadcast_async_(x, 0, name)]
    for call in calls:
        for is_done in (False, True):
            mine = world.tensor(np.ones(world.size))
            handle, alive = call(mine, name="dropped"), weakref.ref(mine)
            api.barrier() if is_done else None
            del mine, handle
            api.barrier()
            wait_until(lambda alive=alive: alive() is None)


@case(when=has_views)
def operations_without_handles_run_in_order(world):
    api = world.api
    for mine in (world.tensor(np.ones((2, 3))), *world.front.strided(np.ones((2, 3)), "float32")):
        for _ in range(3):
            api.allreduce_async_(mine, op=api.Sum)
        world.check(api.allreduce(mine, op=api.Max), np.full((2, 3), world.size**3))


@case()
def a_copy_of_a_handle_works_or_raises(world):
    api, one = world.api, world.tensor([1])
    for copy in (int, lambda handle: pickle.loads(pickle.dumps(handle))):
        number = copy(api.allreduce_async(one, op=api.Sum))
        api.barrier()
        world.check(api.synchronize(number), [world.size])
    number = api.allreduce_async(one) + 0
    with raises(ValueError, "keep the handle itself"):
        api.synchronize(number)
