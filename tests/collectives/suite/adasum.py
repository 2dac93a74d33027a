"""The reduction that adds orthogonal gradients and averages parallel ones."""

import numpy as np
from harness import raises

from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.adasum import check_adasum, related_inputs
from hpcdl.selftest.cases.world import case, without_nccl


@case(when=without_nccl)
def orthogonal_inputs_add_equal_ones_average_and_zeros_do_nothing(world):
    for values, expected in [
        (np.eye(world.size)[world.rank], np.ones(world.size)),
        ([3, -1], [3, -1]),
        ([0, 0], [0, 0]),
        ([3, -1] if world.rank == world.last else [0, 0], [3, -1]),
    ]:
        world.check(world.api.allreduce(world.tensor(values), op=world.api.Adasum), expected)


@case()
def each_tensor_of_a_group_has_its_own_coefficients(world):
    shapes = [(1,), (700,), (0,), (4, 2), (31,)]
    tensors, parts = zip(*(related_inputs(world, shape, seed=len(shape)) for shape in shapes))
    options = {"op": world.api.Adasum, "prescale_factor": 0.5, "postscale_factor": -3.0}
    results = world.api.grouped_allreduce(tensors, **options)
    for result, tensor, values in zip(results, tensors, parts):
        check_adasum(world, result, -1.5 * world.adasum(values))
        world.check(world.api.allreduce(tensor, **options), world.front.values(result))


@case()
def fusing_changes_no_bit_of_a_result(world):
    shapes = [(3,), (world.chunk_bytes + 5,), (1,), (world.chunk_bytes // 3,), (64,)]
    tensors, parts = zip(*(related_inputs(world, shape, seed=shape[0]) for shape in shapes))
    results = world.api.grouped_allreduce(tensors, op=world.api.Adasum)
    for result, tensor, values in zip(results, tensors, parts):
        check_adasum(world, result, world.adasum(values))
        world.check(world.api.allreduce(tensor, op=world.api.Adasum), world.front.values(result))


@case(ranks=2)
def on_a_process_set_and_under_join(world):
    api = world.api
    mine, parts = related_inputs(world, (50,))
    with world.process_sets(list(world.ranks)[1:]) as (rest,):
        if rest.included():
            result = api.allreduce(mine, op=api.Adasum, process_set=rest)
            check_adasum(world, result, world.adasum(parts[1:], rest.ranks))
    if world.rank != 0:
        expected = world.adasum([0 * parts[0], *parts[1:]])
        check_adasum(world, api.allreduce(mine, op=api.Adasum), expected)
    assert api.join() != 0


@case(ranks=6, any_size=True)
def every_size_up_to_seven(world):
    api, (mine, parts) = world.api, related_inputs(world, (700,))
    orthogonal, equal, zeros = np.eye(7)[world.rank], [3, -1], [0, 0]
    tensors = [mine, *map(world.tensor, (orthogonal, equal, zeros))]
    with world.process_sets(*(list(range(size)) for size in range(1, world.size))) as smaller:
        for members in (each for each in [*smaller, api.global_process_set] if each.included()):
            size = members.size()
            results = api.grouped_allreduce(tensors, op=api.Adasum, process_set=members)
            expected = [reference.adasum(parts[:size]), 1.0 * (np.arange(7) < size), equal, zeros]
            for result, values in zip(results, expected):
                check_adasum(world, result, np.array(values))
            world.check(api.allreduce(mine, op=api.Sum, process_set=members), sum(parts[:size]))


@case()
def only_an_allreduce_of_floats_takes_it(world):
    with raises(ValueError, "Adasum", "int32"):
        world.api.allreduce(world.tensor([1], "int32"), op=world.api.Adasum)
    with raises(ValueError, "only allreduce"):
        world.api.reducescatter(world.tensor([1]), op=world.api.Adasum)
