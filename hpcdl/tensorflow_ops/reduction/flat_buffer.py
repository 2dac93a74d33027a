"""Returns a step's small gradients to a graph as one tensor, which the graph splits in place.

Making a tensor in Python costs more than reducing a small one. Nothing changes between the ranks:
the core still gets each gradient where it lies, and only writes its result somewhere else.
"""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from hpcdl import _core
from hpcdl.runtime.ops.arrays import Array
from hpcdl.runtime.ops.operations import Description
from hpcdl.tensorflow_ops import tensors

_SMALL_BYTES = 256 << 10
_FEWEST = 4
_DTYPES = (tf.float16, tf.float32, tf.float64)


class _Slot(NamedTuple):
    at: int  # the index among the gradients
    start: int  # in elements
    size: int
    shape: tuple[int, ...]


class Member:
    """A gradient, with the address in the buffer that its total goes to."""

    __slots__ = ("address", "code", "shape", "tensor")

    def __init__(self, tensor: Any, address: int, code: int, shape: tuple[int, ...]) -> None:
        self.tensor, self.address, self.code, self.shape = tensor, address, code, shape

    def __truediv__(self, divisor: int) -> Any:
        return self.tensor / divisor


_IN_THE_BUFFER = object()


def tensor_of(gradient: Any) -> Any:
    return gradient.tensor if type(gradient) is Member else gradient


def values_of(total: Any, gradient: Any) -> Array:
    """Of a gradient's dense total, wherever the core has written it."""
    if total is not _IN_THE_BUFFER:
        return tensors.host_view(tensor_of(total))
    dtype = gradient.tensor.dtype
    memory = (ctypes.c_char * (math.prod(gradient.shape) * dtype.size)).from_address(
        gradient.address
    )
    return np.frombuffer(memoryview(memory), dtype.as_numpy_dtype)


class _BufferOperations(tensors.TensorOperations):
    def readable(self, tensor: Any) -> Any:
        return tensor if type(tensor) is Member else super().readable(tensor)

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return tensor.shape if type(tensor) is Member else super().shape(tensor)

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        return _IN_THE_BUFFER if type(like) is Member else super().empty(like, shape)

    def describe(self, source: Any, target: Any) -> Description:
        if type(source) is not Member:
            return super().describe(source, target)
        return tensors.address_of(source.tensor), source.address, source.code, source.shape, 0, 0


operations = _BufferOperations()


class FlatBuffer:
    """Made while a graph is traced. It may be empty, and is then a tensor without elements."""

    def __init__(self, gradients: Sequence[Any]) -> None:
        small = [(at, each) for at, each in enumerate(gradients) if _is_small(each)]
        self._dtype = small[0][1].dtype.base_dtype if small else tf.float32
        small = [(at, each) for at, each in small if each.dtype.base_dtype == self._dtype]
        self._slots: list[_Slot] = []
        self._length = 0
        # TensorFlow splits without copying only if every part is aligned.
        step = tensors.ALIGNMENT // self._dtype.size
        for at, each in small if len(small) >= _FEWEST else ():
            shape = tuple(each.shape)
            self._slots.append(_Slot(at, self._length, math.prod(shape), shape))
            self._length += -(-math.prod(shape) // step) * step
        self.spec = tf.TensorSpec([self._length], self._dtype)
        self._memory: list[Array] = []

    def without_members(self, gradients: Sequence[Any]) -> list[Any]:
        rest = list(gradients)
        for slot in self._slots:
            rest[slot.at] = None
        return rest

    def open(self, gradients: list[Any]) -> Array:
        """Puts a `Member` in the place of each member, and returns the array behind them."""
        width, code = self._dtype.size, tensors.CODES[self._dtype]
        # The last step's memory, if TensorFlow has let go of it, saves faulting in new pages.
        memory = self._memory.pop() if self._memory else None
        if memory is None or sys.getrefcount(memory) > _UNSHARED:
            memory = np.empty(self._length * width + tensors.ALIGNMENT, np.uint8)
        offset = -_core.address_of(memory) % tensors.ALIGNMENT
        flat = np.ndarray(self._length, self._dtype.as_numpy_dtype, memory, offset)
        self._memory.append(memory)
        base = _core.address_of(memory) + offset
        for at, start, _, shape in self._slots:
            gradients[at] = Member(gradients[at], base + start * width, code, shape)
        return flat

    def close(self, flat: Array, totals: Sequence[Any]) -> Any:
        """Copies in the members that the core has not written, and returns the tensor."""
        for at, start, size, _ in self._slots:
            if totals[at] is not _IN_THE_BUFFER:
                flat[start : start + size] = tensors.host_view(tensor_of(totals[at])).reshape(-1)
        return tensors.adopt(flat, 0, self._dtype, flat.shape)

    def split_into(self, results: list[Any], flat: Any) -> None:
        if not self._slots:
            return
        lengths = np.diff([*(slot.start for slot in self._slots), self._length])
        parts = tf.split(flat, lengths.tolist())
        for (at, _, size, shape), part, length in zip(self._slots, parts, lengths):
            results[at] = tf.reshape(part if size == length else tf.slice(part, [0], [size]), shape)


def _is_small(gradient: Any) -> bool:
    return (
        isinstance(gradient, tf.Tensor)
        and gradient.dtype in _DTYPES
        and 0 < (gradient.shape.num_elements() or 0) * gradient.dtype.size <= _SMALL_BYTES
    )


def _references_to_a_local() -> int:
    local = object()
    return sys.getrefcount(local)


_UNSHARED = _references_to_a_local()
