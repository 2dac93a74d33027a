"""The collectives on NumPy arrays, which `hpcdl` itself exports."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hpcdl import _core
from hpcdl.runtime.ops.collectives import NAMES, Collectives
from hpcdl.runtime.ops.handles import Layout
from hpcdl.runtime.ops.operations import DTYPE_CODES, LARGEST_GUESS_BYTES, Description, Operations

Array = NDArray[Any]


@functools.cache
def _dtype_code(dtype: np.dtype[Any]) -> int:
    if dtype.name not in DTYPE_CODES:
        raise ValueError(f"hpcdl cannot carry arrays of {dtype}; it takes {', '.join(DTYPE_CODES)}")
    return DTYPE_CODES[dtype.name]


class ArrayOperations(Operations[Array]):
    def readable(self, tensor: Any) -> Array:
        array = tensor if isinstance(tensor, np.ndarray) else np.asarray(tensor)
        flags = array.flags
        if flags.c_contiguous and flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="), order="C")

    def writable(self, tensor: Any) -> Array:
        if not isinstance(tensor, np.ndarray):
            raise ValueError(f"the result needs a NumPy array to go into, not {type(tensor)}")
        if not tensor.flags.writeable:
            raise ValueError("the result cannot go into a read-only array")
        return self.readable(tensor)

    def describe(self, source: Array, target: Array) -> Description:
        code = _dtype_code(source.dtype)
        address = _core.address_of(source)
        output = address if target is source else _core.address_of(target)
        return address, output, code, source.shape, 0, 0

    def describe_plain(self, tensor: Any) -> Description | None:
        if type(tensor) is np.ndarray and tensor.flags.carray and tensor.dtype.isnative:
            code, address = _dtype_code(tensor.dtype), _core.address_of(tensor)
            return address, address, code, tensor.shape, 0, 0
        return None

    def layout_of(self, tensor: Any) -> Layout | None:
        if not isinstance(tensor, np.ndarray):
            return None
        return tensor.ctypes.data, tensor.itemsize, tensor.shape, tensor.strides

    def empty(self, like: Array, shape: tuple[int, ...]) -> Array:
        return np.empty(shape, like.dtype)

    def room_for(self, source: Array, times: int) -> Array:
        if not source.ndim or source.nbytes * times >= LARGEST_GUESS_BYTES:
            return source
        return np.empty((len(source) * times, *source.shape[1:]), source.dtype)

    def from_buffer(self, buffer: _core.Buffer, like: Array, shape: tuple[int, ...]) -> Array:
        return np.ndarray(shape, like.dtype, memoryview(buffer))

    def from_splits(self, splits: list[int], like: Any) -> Array:
        return np.array(splits, np.int64)

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def shape(self, tensor: Array) -> tuple[int, ...]:
        return tensor.shape


operations = ArrayOperations()
_collectives = Collectives(operations)

allgather = _collectives.allgather
allgather_async = _collectives.allgather_async
allreduce = _collectives.allreduce
allreduce_ = _collectives.allreduce_
allreduce_async = _collectives.allreduce_async
allreduce_async_ = _collectives.allreduce_async_
alltoall = _collectives.alltoall
alltoall_async = _collectives.alltoall_async
broadcast = _collectives.broadcast
broadcast_ = _collectives.broadcast_
broadcast_async = _collectives.broadcast_async
broadcast_async_ = _collectives.broadcast_async_
grouped_allgather = _collectives.grouped_allgather
grouped_allgather_async = _collectives.grouped_allgather_async
grouped_allreduce = _collectives.grouped_allreduce
grouped_allreduce_ = _collectives.grouped_allreduce_
grouped_allreduce_async = _collectives.grouped_allreduce_async
grouped_allreduce_async_ = _collectives.grouped_allreduce_async_
grouped_reducescatter = _collectives.grouped_reducescatter
grouped_reducescatter_async = _collectives.grouped_reducescatter_async
recv = _collectives.recv
recv_async = _collectives.recv_async
reducescatter = _collectives.reducescatter
reducescatter_async = _collectives.reducescatter_async
send = _collectives.send
send_async = _collectives.send_async

if not TYPE_CHECKING:  # a type checker follows only a literal list
    __all__ = NAMES
