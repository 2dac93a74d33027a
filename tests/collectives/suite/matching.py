"""Operations find each other by name, whatever the order or the thread."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import raises, wait_until

from hpcdl.selftest.cases.world import case


@case()
def any_submission_order(world):
    inputs = [world.inputs((index + 1,), seed=index) for index in range(40)]
    for step in range(3):  # later steps come from the cache
        order = np.random.default_rng([world.rank, step]).permutation(len(inputs))
        handles = {
            index: world.api.allreduce_async(inputs[index][0], name=f"t{index}", op=world.api.Sum)
            for index in order
        }
        for index, handle in handles.items():
            world.check_reduced(world.api.synchronize(handle), inputs[index][1])


@case(ranks=2)
def an_operation_that_a_rank_lacks_holds_nothing_up(world):
    api = world.api
    mine, parts = world.inputs((4,))
    if world.rank == 0:
        handle = api.allreduce_async(mine, name="early", op=api.Sum)
    world.check_usable()
    assert world.rank != 0 or not api.poll(handle)
    api.barrier()
    if world.rank != 0:
        handle = api.allreduce_async(mine, name="early", op=api.Sum)
    world.check_reduced(api.synchronize(handle), parts)


@case()
def several_threads(world):
    def work(thread):
        for step in range(8):
            mine, parts = world.inputs((50 * thread + 1,), seed=step)
            name = f"thread {thread}"
            world.check_reduced(world.api.allreduce(mine, name=name, op=world.api.Sum), parts)
            world.check(world.api.allgather(mine, name=name), np.concatenate(parts))
        return thread

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 1, 2, 3]


@case()
def a_name_is_taken_until_its_handle_is_collected(world):
    api = world.api
    mine, parts = world.inputs((4,))
    handle = api.allreduce_async(mine, name="twice", op=api.Sum)
    world.check_usable()  # by now it has run, which must not matter
    with raises(ValueError, "twice", "pending"):
        api.allreduce(mine, name="twice", op=api.Sum)
    world.check(api.broadcast(mine, 0, name="twice"), parts[0])
    wait_until(lambda: api.poll(handle))
    again = api.allreduce_async(mine, name="twice", op=api.Max)
    world.check_reduced(api.synchronize(handle), parts)
    with raises(ValueError, "twice", "pending"):
        api.allreduce(mine, name="twice", op=api.Sum)
    world.check_reduced(api.synchronize(again), parts, "float32", "Max")


@case()
def a_name_may_change_its_meaning(world):
    for shape, dtype, op in [(3, "int8", "Sum"), (4, "int8", "Sum"), (4, "float64", "Min")] * 2:
        mine, parts = world.inputs(shape, dtype)
        result = world.api.allreduce(mine, name="fickle", op=world.op(op))
        world.check_reduced(result, parts, dtype, op)


@case()
def unusual_names(world):
    names = ["a", "a\0b", "a\0c", "größe/层", "#0", "long" * (world.chunk_bytes // 2)]
    order = names if world.rank % 2 else names[::-1]
    handles = {
        name: world.api.allreduce_async(
            world.tensor(names.index(name)), name=name, op=world.api.Sum
        )
        for name in order
    }
    for index, name in enumerate(names):
        world.check(world.api.synchronize(handles[name]), index * world.size)
