"""Adasum, whose kernels no other reduction uses."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpcdl.selftest.cases import reference
from hpcdl.selftest.cases.world import World, case

FLOATS = ("float16", "bfloat16", "float32", "float64")


def related_inputs(
    world: World, shape: tuple[int, ...], dtype: str = "float32", seed: int = 0
) -> tuple[Any, list[Any]]:
    """With a common part, since long random vectors are so nearly orthogonal that they just add."""
    common = reference.sample(world.size, shape, dtype, seed)
    parts = [part + common for part in world.inputs(shape, dtype, seed)[1]]
    return world.tensor(parts[world.rank], dtype), parts


def check_adasum(world: World, tensor: Any, expected: Any, dtype: str = "float32") -> None:
    actual = world.front.values(tensor)
    assert (world.front.dtype(tensor), actual.shape) == (dtype, np.shape(expected))
    # Terms cancel, so the error follows the size of the inputs and not of each result.
    # In float64 it is that of a long dot product, summed in another order.
    bound = 1e-11 if dtype == "float64" else 1e-5
    close = np.isclose(actual.astype(np.float64), expected, reference.tolerance(dtype), bound)
    assert close.all(), f"{dtype} {actual.shape}: {actual[~close]} != {expected[~close]}"


@case()
def every_float_and_size(world: World) -> None:
    for dtype in (name for name in FLOATS if name in world.front.dtypes):
        for shape in [(), (0,), (2,), (5, 3), (world.chunk_bytes // 2 + 1,)]:
            mine, parts = related_inputs(world, shape, dtype)
            result = world.api.allreduce(mine, op=world.api.Adasum)
            check_adasum(world, result, world.adasum(parts), dtype)
        world.check_same_everywhere(world.front.values(result), dtype)
