"""Recognises the result of an allreduce among gradients, by a few of its values.

A graph hands on values and not objects, and a program may have clipped them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcdl.runtime.ops import handles
from hpcdl.runtime.ops.arrays import Array
from hpcdl.runtime.ops.operations import Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training.gradients import Rows
from hpcdl.tensorflow_ops.tensors import address_of, host_view

_LENGTH = 64
_LARGEST_KEPT = 1024


class Sample(NamedTuple):
    size: int
    values: Array
    tensor: Any = None
    """If it is small. While it is held, no other gets its address."""

    def equals(self, other: Sample) -> bool:
        return self.size == other.size and np.array_equal(self.values, other.values)

    def shares_memory_with(self, other: Sample) -> bool:
        ours, theirs = self.tensor, other.tensor
        return ours is not None and theirs is not None and address_of(ours) == address_of(theirs)

    def is_near(self, other: Sample, tolerance: float, at_any_scale: bool = False) -> bool:
        ours, theirs = self.values, other.values
        if self.size != other.size or min(map(np.count_nonzero, (ours, theirs))) < 3:
            return False
        with np.errstate(all="ignore"):
            if at_any_scale:
                ours, theirs = ours / np.linalg.norm(ours), theirs / np.linalg.norm(theirs)
            return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))

    def is_multiple_of(self, other: Sample) -> bool:
        return _are_telling(self.values) and self.is_near(other, 1e-5, at_any_scale=True)


def _are_telling(values: Array) -> bool:
    """Fewer different values can agree by chance, as a count of samples and a gradient of 2 do."""
    return len(np.unique(values[values != 0])) >= 3


class Reduction(NamedTuple):
    own: Sample
    result: Sample

    def gave(self, sample: Sample) -> bool:
        """Whether this is the result, perhaps scaled or clipped, and not the rank's own term."""
        own, result = self
        if sample.size != result.size:
            return False
        if sample.shares_memory_with(result):
            return bool(sample.values.any())
        if sample.is_multiple_of(result) and not sample.is_multiple_of(own):
            return True
        is_new = sample.values != own.values if own.size == sample.size else True
        return _are_telling(sample.values[(sample.values == result.values) & is_new])

    def nearly_gave(self, sample: Sample) -> bool:
        """A rank's own gradient is at most about half of a sum."""
        is_near = sample.is_near(self.result, 0.25) and not sample.is_near(self.own, 0.25)
        is_same = sample.equals(self.result) and not sample.equals(self.own)
        return is_near or is_same or self.gave(sample)


_by_hand: deque[tuple[ProcessSet, Reduction]] = deque(maxlen=2048)
"""The program's own sums since the latest step of a distributed optimizer."""
handles.forgetters.append(_by_hand.clear)
has_summing_optimizer = False


def sample_of(values: Array) -> Sample:
    flat = values.reshape(-1)
    some = flat[:: flat.size // _LENGTH | 1][: 2 * _LENGTH]
    return Sample(flat.size, some.astype(np.complex128))


def sample_of_gradient(gradient: Any) -> Sample:
    tensor = gradient.values if isinstance(gradient, Rows) else gradient
    sample = sample_of(host_view(tensor))
    return sample._replace(tensor=tensor) if 0 < sample.size <= _LARGEST_KEPT else sample


def are_wanted(op: int, tensor: Any) -> bool:
    """To sample a GPU's tensor is to copy all of it."""
    values = tensor.values if isinstance(tensor, Rows) else tensor
    return op == Sum and (has_summing_optimizer or "device:CPU:" in values.backing_device)


def note_allreduce(
    tensors: Sequence[Any], results: Sequence[Any], op: int, process_set: ProcessSet
) -> None:
    for own, result in zip(tensors, results):
        if (own.dtype.is_floating or own.dtype.is_complex) and are_wanted(op, own):
            _by_hand.append((process_set, Reduction(*map(sample_of_gradient, (own, result)))))


def take_allreduces(process_set: ProcessSet) -> list[Reduction]:
    noted = [_by_hand.popleft() for _ in range(len(_by_hand))]
    return [reduction for members, reduction in noted if members is process_set]
