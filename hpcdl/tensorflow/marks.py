"""Tells gradients that a tape has reduced from those that an optimizer still has to.

Between the two, a program may clip or unscale them, in another function. So it is the variable
that is marked, and a few of the gradient's values that confirm the mark.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from hpcdl.runtime import arrays
from hpcdl.runtime.gradients import Gradients, Rows
from hpcdl.runtime.operations import BLOCKING, Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.tensorflow.tensors import host_view

_SAMPLES = 16
_OVERFLOW = 1e40
_SQUARED_TOLERANCE = 1e-8  # what follows a reduction need not be deterministic on a GPU

_marks: dict[tuple[ProcessSet, int], tuple[bool, weakref.ref[Any]]] = {}


def identity_of(variable: Any) -> Any:
    """The same object however Keras and mixed precision have wrapped the variable."""
    return getattr(variable, "handle", variable)


def mark(process_set: ProcessSet, variable: Any, is_local: bool) -> None:
    """Notes that the variable's gradient was handed out as final."""
    identity = identity_of(variable)
    key = process_set, id(identity)
    # The mark ends with the variable, whose id another may get.
    _marks[key] = is_local, weakref.ref(identity, lambda _: _marks.pop(key, None))


def take_mark(process_set: ProcessSet, variable: Any) -> bool | None:
    """None if there is no mark, and otherwise whether the variable is local."""
    return _marks.pop((process_set, id(identity_of(variable))), (None,))[0]


def equal_everywhere(gradients: Gradients, name: str | None, process_set: ProcessSet) -> list[bool]:
    """Judges each by the variance of a few values, from sums, which a joined rank leaves alone."""
    samples = np.zeros((len(gradients), _SAMPLES))
    with np.errstate(all="ignore"):
        for row, gradient in zip(samples, gradients):
            if gradient is not None:
                tensor = gradient.values if isinstance(gradient, Rows) else gradient
                flat = host_view(tensor).reshape(-1)
                some = flat[:: flat.size // _SAMPLES | 1][:_SAMPLES]
                row[: len(some)] = some.real
                if not row.any():  # as in most rows of an embedding
                    places = np.flatnonzero(flat)[:_SAMPLES]
                    row[: len(places)] = flat[places].real * (places + 1)
        samples[~np.isfinite(samples)] = _OVERFLOW  # which a loss scaler expects now and then
        sums = [np.ones(1), samples, np.square(samples)]
        arrays.operations.allreduce(
            sums, name and f"{name}.samples", Sum, 1, 1, process_set, BLOCKING, True, False
        )
        squared_mean = np.square(sums[1] / sums[0]).sum(1)
        variance = (sums[2] / sums[0]).sum(1) - squared_mean
        return list(map(bool, variance <= _SQUARED_TOLERANCE * squared_mean))
