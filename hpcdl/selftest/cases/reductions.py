"""The arithmetic of allreduce and reducescatter."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import numpy as np

from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import World, case, without_nccl


def both_reductions(
    world: World, values: Any, dtype: str, expected: Any, rounded: bool = False, **options: Any
) -> None:
    """Checks rows of `values`, below and above the size at which ranks divide the work."""
    for rows in (world.size, 1500):
        mine = world.tensor(np.tile(np.asarray(values), (rows, 1)), dtype)
        whole = np.tile(np.asarray(expected), (rows, 1))
        world.check(world.api.allreduce(mine, **options), whole, dtype, rounded=rounded)
        my_rows = reference.share(whole, world.rank, world.size)
        world.check(world.api.reducescatter(mine, **options), my_rows, dtype, rounded=rounded)


@case()
def every_dtype_and_op(world: World) -> None:
    for dtype in world.front.dtypes:
        for shape in [(3, 7), (4099,)]:
            mine, parts = world.inputs(shape, dtype)
            handles = {
                op: world.api.allreduce_async(mine, op=world.op(op))
                for op in reference.ops_for(dtype)
            }
            for op, handle in handles.items():
                world.check_reduced(world.api.synchronize(handle), parts, dtype, op)
            world.check(mine, parts[world.rank], dtype, note="the input")


@case()
def reducescatter_of_every_dtype(world: World) -> None:
    for seed, dtype in enumerate(world.front.dtypes):
        mine, parts = world.inputs((seed + 1, 3), dtype, seed)
        for op in reference.ops_for(dtype):
            expected = reference.share(reference.reduce(parts, dtype, op), world.rank, world.size)
            result = world.api.reducescatter(mine, op=world.op(op))
            world.check(result, expected, dtype, rounded=op == "Average", note=op)


@case()
def average_is_the_default(world: World) -> None:
    mine, parts = world.inputs((9,))
    world.check_reduced(world.api.allreduce(mine), parts, "float32", "Average")


@case()
def scale_factors(world: World) -> None:
    kinds = ("int8", "int64", "uint8", "float16", "bfloat16", "float32", "float64", "complex64")
    for dtype in (name for name in kinds if name in world.front.dtypes):
        mine, parts = world.inputs((1100,), dtype)
        pending: list[Any] = []
        for op in reference.ops_for(dtype):
            for pre, post in [(0.5, 1.0), (1.0, 0.75), (-1.0, -0.5)]:
                if pre >= 0 or not dtype.startswith("u"):
                    factors = {"prescale_factor": pre, "postscale_factor": post}
                    handle = world.api.allreduce_async(mine, op=world.op(op), **factors)
                    pending.append((handle, op, pre, post))
        for handle, *how in pending:
            world.check_reduced(world.api.synchronize(handle), parts, dtype, *how)


@case()
def integers_are_truncated_toward_zero_after_each_factor(world: World) -> None:
    spare = 2 * world.size - 1
    values = [spare, -spare] if world.rank == world.last else [0, 0]
    both_reductions(world, values, "int32", [1, -1], op=world.api.Average)
    factors: Any = {"prescale_factor": 0.5, "postscale_factor": 1.5}
    expected = [int(1.5 * world.size), -int(1.5 * world.size), 0]
    both_reductions(world, [3, -3, 1], "int32", expected, op=world.api.Sum, **factors)


@case()
def averages_of_small_integers_do_not_overflow(world: World) -> None:
    for dtype in map(world.nearest, ("int8", "uint8", "int16", "int32")):
        extremes = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        both_reductions(world, extremes, dtype, extremes, op=world.api.Average)


@case()
def large_integers_keep_every_digit(world: World) -> None:
    value = 2**59 + 1
    both_reductions(world, [value, -value], "int64", [value, -value], op=world.api.Average)
    both_reductions(world, [value], "int64", [value * world.size], op=world.api.Sum)


@case()
def averages_of_64_bit_integers_are_exact(world: World) -> None:
    for dtype in sorted({"int64", "uint64"} & set(world.front.dtypes)):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        parts = [[2**62 + 1, most, least, most - r, least + r * r] for r in world.ranks]
        expected: Any = [int(Fraction(sum(column), world.size)) for column in zip(*parts)]
        mine, expected = np.array(parts[world.rank], dtype), np.array(expected, dtype)
        both_reductions(world, mine, dtype, expected, op=world.api.Average)
        world.check(world.api.allreduce(world.tensor(mine[:1], dtype)), expected[:1], dtype)


@case()
def scaled_integers_keep_every_digit(world: World) -> None:
    values = [2**62 + 3, -(2**61) - 7, 2**54 + 1]
    for pre, post in [(0.5, 1.0), (4.0, 0.25), (-1.0, 0.3), (2.0**20, -(2.0**-21))]:
        expected = [int(int(each * Fraction(pre)) * Fraction(post)) for each in values]
        factors: Any = {"prescale_factor": pre, "postscale_factor": post}
        both_reductions(world, values, "int64", expected, op=world.api.Average, **factors)
    both_reductions(world, [10], "int64", [3], op=world.api.Max, postscale_factor=0.3)


@case()
def a_float16_sum_that_is_scaled_down_does_not_overflow(world: World) -> None:
    factors = {"prescale_factor": 0.75, "postscale_factor": 4 / 3}
    both_reductions(world, [60000], "float16", [60000], True, op=world.api.Average, **factors)
    both_reductions(
        world, [32768], "float16", [4096 * world.size], op=world.api.Sum, postscale_factor=0.125
    )


@case()
def integer_sums_wrap_as_in_numpy(world: World) -> None:
    for dtype in ("int8", "uint8", "int64"):
        parts = np.full((world.size, 1), np.iinfo(dtype).max, dtype)
        both_reductions(world, parts[0], dtype, parts.sum(0, dtype), op=world.api.Sum)


@case(when=without_nccl)
def half_floats_accumulate_in_float32(world: World) -> None:
    both_reductions(world, [65504, -60000], "float16", [65504, -60000], op=world.api.Average)
    for dtype, large in [("float16", 2048), ("bfloat16", 256)]:
        if dtype in world.front.dtypes:
            # In 16 bits, large + 1 is large again.
            parts = [large, *[1] * world.last]
            expected = world.front.values(world.tensor([sum(parts)], dtype))
            both_reductions(world, [parts[world.rank]], dtype, expected, op=world.api.Sum)


@case()
def nan_on_any_rank_wins(world: World) -> None:
    for dtype in (name for name in world.front.dtypes if "float" in name):
        values = np.ones(world.size + 1)
        values[world.rank] = np.nan
        for op in reference.ops_for(dtype):
            expected = [*[np.nan] * world.size, world.size if op == "Sum" else 1]
            both_reductions(world, values, dtype, expected, op == "Average", op=world.op(op))


@case()
def infinities_and_subnormals_survive(world: World) -> None:
    for dtype in ("float16", "float32", "float64"):
        tiny = float(np.nextafter(0, 1, dtype=dtype))
        expected = [np.inf, -np.inf, tiny * world.size]
        both_reductions(world, [np.inf, -np.inf, tiny], dtype, expected, op=world.api.Sum)


@case(ranks=2)
def all_ranks_get_the_same_bits(world: World) -> None:
    random = np.random.default_rng(world.rank)
    for dtype in ("float16", "bfloat16", "float32", "float64", "complex64"):
        for count in (7, 1000, 20_001) if dtype in world.front.dtypes else ():
            values = random.standard_normal(count) * 10.0 ** random.integers(-3, 3, count)
            # Equal as numbers, so only the order of the operands decides.
            values[:2] = (0.0, np.nan) if world.rank % 2 else (-0.0, -np.nan)
            for op in reference.ops_for(dtype)[:3]:
                result = world.api.allreduce(world.tensor(values, dtype), op=world.op(op))
                world.check_same_everywhere(world.front.values(result), f"{dtype} {count} {op}")


@case()
def three_hundred_fused_tensors_at_odd_offsets(world: World) -> None:
    for dtype in ("int8", "float16", "float32"):
        whole, parts = world.inputs((46_000,), dtype)
        bounds = np.cumsum(range(301)) + np.arange(301)  # with an element between any two
        spans = [slice(start + 1, end) for start, end in zip(bounds, bounds[1:])]
        options = {"op": world.api.Sum, "prescale_factor": 2}
        results = world.api.grouped_allreduce([whole[span] for span in spans], **options)
        for span, result in zip(spans, results):
            world.check(result, 2 * np.sum(parts, 0)[span], dtype)
