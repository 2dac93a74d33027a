"""Tells whether all ranks hold the same gradients, without sending them."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.operations import Max, Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training import checksums
from hpcdl.runtime.training.gradients import Gradients, Rows
from hpcdl.tensorflow_ops.tensors import host_view

_DIRECTIONS = np.random.RandomState(0).standard_normal((1021, 4)).astype(np.float32)
_OVERFLOW = 1e40
_ROUNDING = 1e-5


def _checksum(gradient: Any) -> int:
    if gradient is None or isinstance(gradient, Rows):
        return checksums.combined(map(_checksum, gradient or ()))
    return checksums.checksum(host_view(gradient).ravel().view(np.uint8).data)


def equal_everywhere(gradients: Gradients, name: str | None, process_set: ProcessSet) -> list[bool]:
    table = np.array([checksums.bounds(_checksum(each)) for each in gradients], np.int64)
    arrays.allreduce_(table, name=name and f"{name}.checksums", op=Max, process_set=process_set)
    return [not checksums.ranks_differ(*row) for row in table.tolist()]


def equal_but_for_rounding(
    gradients: Gradients, name: str | None, process_set: ProcessSet
) -> tuple[list[bool], int]:
    """Judges each by the variance of its sketch. Also counts the ranks that have not joined."""
    with np.errstate(all="ignore"):
        sketches = np.array(list(map(_sketch, gradients)))
    sketches[~np.isfinite(sketches).all(1)] = _OVERFLOW  # which a loss scaler expects now and then
    sums = [np.ones(1), sketches, np.square(sketches)]
    arrays.grouped_allreduce_(sums, None, name and f"{name}.sketches", Sum, process_set=process_set)
    squared_mean = np.square(sums[1] / sums[0]).sum(1)
    variance = (sums[2] / sums[0]).sum(1) - squared_mean
    return list(map(bool, variance <= _ROUNDING**2 * squared_mean)), int(sums[0][0])


def _sketch(gradient: Any) -> arrays.Array:
    """A few random projections of all the values, and an estimate of their norm."""
    if gradient is None:
        flat = np.zeros(0)
    elif isinstance(gradient, Rows):
        flat = (host_view(gradient.values).T * (2 + np.cos(host_view(gradient.indices)))).ravel()
    else:
        flat = host_view(gradient).ravel()
    flat = flat.real + flat.imag / 2 if flat.dtype.kind == "c" else flat
    width = len(_DIRECTIONS)
    rest = flat.size % width
    rows = np.vstack(
        [flat[:rest] @ _DIRECTIONS[:rest], flat[rest:].reshape(-1, width) @ _DIRECTIONS]
    )
    projections = np.cos(np.arange(len(rows)) ** 2) @ rows
    return np.append(projections, np.linalg.norm(rows.astype(np.float64)))
