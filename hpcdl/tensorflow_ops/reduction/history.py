"""Remembers what has been reduced, so that an optimizer does not reduce it again."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpcdl.runtime import session
from hpcdl.runtime.ops.operations import Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training.gradients import Rows
from hpcdl.tensorflow_ops.reduction import subsamples
from hpcdl.tensorflow_ops.reduction.subsamples import Reduction

has_summing_optimizer = False
"""A fact about the program, so it outlasts a session."""


class Record(NamedTuple):
    """Of a gradient that the program was given as final."""

    is_local: bool
    reduction: Reduction | None


class History:
    """A program may clip or unscale a gradient before it applies it, also in another function.

    So a record belongs to the variable, and the gradient's checksum has to confirm it.
    """

    def __init__(self) -> None:
        self._records: dict[tuple[ProcessSet, int], tuple[Record, weakref.ref[Any]]] = {}
        # The program's own allreduces since the latest step of a distributed optimizer.
        self._sums: deque[tuple[ProcessSet, Reduction]] = deque(maxlen=2048)

    def add_record(self, process_set: ProcessSet, variable: Any, record: Record) -> None:
        identity = identity_of(variable)
        key = process_set, id(identity)
        # The record ends with the variable, whose id another may get.
        self._records[key] = record, weakref.ref(identity, lambda _: self._records.pop(key, None))

    def take_record(self, process_set: ProcessSet, variable: Any) -> Record | None:
        return self._records.pop((process_set, id(identity_of(variable))), (None,))[0]

    def take_sums(self, process_set: ProcessSet) -> list[Reduction]:
        sums = [self._sums.popleft() for _ in range(len(self._sums))]
        return [reduction for members, reduction in sums if members is process_set]


def add_allreduce(
    tensors: Sequence[Any], results: Sequence[Any], op: int, process_set: ProcessSet
) -> None:
    for own, result in zip(tensors, results):
        if (own.dtype.is_floating or own.dtype.is_complex) and wants_subsample(op, own):
            reduction = Reduction(*map(subsamples.of_gradient, (own, result)))
            session.state[History]._sums.append((process_set, reduction))


def wants_subsample(op: int, tensor: Any) -> bool:
    """To subsample a GPU's tensor is to copy all of it."""
    values = tensor.values if isinstance(tensor, Rows) else tensor
    return op == Sum and (has_summing_optimizer or "device:CPU:" in values.backing_device)


def identity_of(variable: Any) -> Any:
    """The same object however Keras and mixed precision have wrapped the variable."""
    return getattr(variable, "handle", variable)
