"""Recognises the result of an allreduce among gradients, by a few of its values.

A graph hands on values and not objects, and a program may have clipped them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpcdl.runtime import double_sums, handles
from hpcdl.runtime.arrays import Array
from hpcdl.runtime.gradients import Rows
from hpcdl.runtime.operations import Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.tensorflow.tensors import host_view

_LENGTH = 64


class Sample(NamedTuple):
    size: int
    values: Array

    def equals(self, other: Sample) -> bool:
        return self.size == other.size and np.array_equal(self.values, other.values)

    def is_near(self, other: Sample, tolerance: float, at_any_scale: bool = False) -> bool:
        """Never with fewer than three values, which can be so by chance."""
        ours, theirs = self.values, other.values
        if self.size != other.size or min(map(np.count_nonzero, (ours, theirs))) < 3:
            return False
        with np.errstate(all="ignore"):
            if at_any_scale:
                ours, theirs = ours / np.linalg.norm(ours), theirs / np.linalg.norm(theirs)
            return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(theirs))

    def is_multiple_of(self, other: Sample) -> bool:
        return self.is_near(other, 1e-5, at_any_scale=True)


class Reduction(NamedTuple):
    own: Sample
    result: Sample

    def gave(self, sample: Sample) -> bool:
        """Whether this is the result, perhaps scaled, and cannot be the rank's own term."""
        if sample.equals(self.own) or not sample.values.any():
            return False
        is_scaled = sample.is_multiple_of(self.result) and not sample.is_multiple_of(self.own)
        return is_scaled or sample.equals(self.result)

    def nearly_gave(self, sample: Sample) -> bool:
        """A rank's own gradient is at most about half of a sum."""
        is_near = sample.is_near(self.result, 0.25) and not sample.is_near(self.own, 0.25)
        return is_near or self.gave(sample)


_by_hand: deque[tuple[ProcessSet, Reduction]] = deque(maxlen=2048)
"""The program's own allreduces since the latest step of a distributed optimizer."""
handles.forgetters.append(_by_hand.clear)
has_summing_optimizer = False


def sample_of(values: Array) -> Sample:
    flat = values.reshape(-1)
    some = flat[:: flat.size // _LENGTH | 1][: 2 * _LENGTH]
    return Sample(flat.size, some.astype(np.complex128))


def sample_of_gradient(gradient: Any) -> Sample:
    return sample_of(host_view(gradient.values if isinstance(gradient, Rows) else gradient))


def are_wanted(op: int, tensor: Any) -> bool:
    """To sample a GPU's tensor is to copy all of it."""
    values = tensor.values if isinstance(tensor, Rows) else tensor
    return has_summing_optimizer or (op == Sum and "device:CPU:" in values.backing_device)


def note_allreduce(
    tensors: Sequence[Any], results: Sequence[Any], op: int, process_set: ProcessSet
) -> None:
    for own, result in zip(tensors, results):
        if own.dtype.is_floating or own.dtype.is_complex:
            double_sums.note_allreduce(own.shape.num_elements())
            if are_wanted(op, own):
                _by_hand.append((process_set, Reduction(*map(sample_of_gradient, (own, result)))))


def take_allreduces(process_set: ProcessSet) -> list[Reduction]:
    noted = [_by_hand.popleft() for _ in range(len(_by_hand))]
    return [reduction for members, reduction in noted if members is process_set]
