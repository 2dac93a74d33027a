"""Recognises the result of an allreduce among gradients, by a few of its values.

A graph hands on values and not objects, and a program may have clipped them.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from hpcdl.runtime.ops.arrays import Array
from hpcdl.runtime.training.gradients import Rows
from hpcdl.tensorflow_ops.tensors import address_of, host_view

_LENGTH = 64
_LARGEST_KEPT = 1024


class Subsample(NamedTuple):
    """Evenly spaced values of a tensor with `size` elements."""

    size: int
    values: Array
    tensor: Any = None
    """If it is small. While it is held, no other gets its address."""

    def equals(self, other: Subsample) -> bool:
        return self.size == other.size and np.array_equal(self.values, other.values)

    def shares_memory_with(self, other: Subsample) -> bool:
        ours, theirs = self.tensor, other.tensor
        return ours is not None and theirs is not None and address_of(ours) == address_of(theirs)

    def is_near(self, other: Subsample, tolerance: float, at_any_scale: bool = False) -> bool:
        ours, theirs = self.values, other.values
        if self.size != other.size or min(map(np.count_nonzero, (ours, theirs))) < 3:
            return False
        with np.errstate(all="ignore"):
            if at_any_scale:
                ours, theirs = ours / np.linalg.norm(ours), theirs / np.linalg.norm(theirs)
            return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))

    def is_multiple_of(self, other: Subsample) -> bool:
        return _are_distinctive(self.values) and self.is_near(other, 1e-5, at_any_scale=True)


def _are_distinctive(values: Array) -> bool:
    """Fewer different values can agree by chance, as a count of samples and a gradient of 2 do."""
    return len(np.unique(values[values != 0])) >= 3


class Reduction(NamedTuple):
    """This rank's input to an allreduce, and the result."""

    own: Subsample
    result: Subsample

    def gave(self, given: Subsample) -> bool:
        """Whether this is the result, perhaps scaled or clipped, and not the rank's own term."""
        own, result = self
        if given.size != result.size:
            return False
        if given.shares_memory_with(result):
            return bool(given.values.any())
        if given.is_multiple_of(result) and not given.is_multiple_of(own):
            return True
        is_new = given.values != own.values if own.size == given.size else True
        return _are_distinctive(given.values[(given.values == result.values) & is_new])

    def nearly_gave(self, given: Subsample) -> bool:
        """A rank's own gradient is at most about half of a sum."""
        is_near = given.is_near(self.result, 0.25) and not given.is_near(self.own, 0.25)
        is_same = given.equals(self.result) and not given.equals(self.own)
        return is_near or is_same or self.gave(given)


def of_array(values: Array) -> Subsample:
    flat = values.reshape(-1)
    some = flat[:: flat.size // _LENGTH | 1][: 2 * _LENGTH]
    return Subsample(flat.size, some.astype(np.complex128))


def of_gradient(gradient: Any) -> Subsample:
    tensor = gradient.values if isinstance(gradient, Rows) else gradient
    taken = of_array(host_view(tensor))
    return taken._replace(tensor=tensor) if 0 < taken.size <= _LARGEST_KEPT else taken
