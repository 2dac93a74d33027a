"""MXNet's arrays, as the core needs them."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from hpcdl import _core
from hpcdl.runtime.ops.operations import DTYPE_CODES, Description, Operations


def _address(tensor: Any) -> int:
    # Unlike DLPack, this also takes an array that oneDNN holds in a layout of its own.
    address = ctypes.c_void_p()
    check_call(_LIB.MXNDArrayGetData(tensor.handle, ctypes.byref(address)))
    return address.value or 0


def _is_on_host(tensor: Any) -> bool:
    return bool(context_of(tensor).device_type.startswith("cpu"))


def _as_kind_of(like: Any, tensor: Any) -> Any:
    return tensor.as_np_ndarray() if isinstance(like, mx.np.ndarray) else tensor


class ArrayOperations(Operations[Any]):
    """The core works outside MXNet's engine, so each array first waits for its queued work."""

    def readable(self, tensor: Any) -> Any:
        if not isinstance(tensor, mx.nd.NDArray):
            raise ValueError(f"expected an MXNet array, not {type(tensor)}")
        with mx.autograd.pause():
            if not isinstance(tensor, mx.np.ndarray) and tensor.stype != "default":
                tensor = tensor.tostype("default")
            if not _is_on_host(tensor):
                tensor = tensor.copyto(mx.cpu())
        tensor.wait_to_read()
        return tensor

    def writable(self, tensor: Any) -> Any:
        tensor = self.readable(tensor)
        if not tensor.writable:
            raise ValueError("the result cannot go into a read-only array")
        check_call(_LIB.MXNDArrayWaitToWrite(tensor.handle))
        return tensor

    def describe(self, source: Any, target: Any) -> Description:
        dtype = np.dtype(source.dtype)
        code = DTYPE_CODES[dtype.names[0] if dtype.names else dtype.name]  # bfloat16 is a record
        address = _address(source)
        return address, address if target is source else _address(target), code, source.shape, 0, 0

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        with mx.np_shape(True):  # or a 0 would mean unknown
            return _as_kind_of(like, mx.nd.empty(shape, mx.cpu(), like.dtype))

    def from_buffer(self, buffer: _core.Buffer, like: Any, shape: tuple[int, ...]) -> Any:
        result = self.empty(like, shape)
        if size := math.prod(shape) * np.dtype(like.dtype).itemsize:
            ctypes.memmove(_address(result), _core.address_of(buffer), size)
        return result

    def from_splits(self, splits: list[int], like: Any) -> Any:
        return mx.nd.array(splits, mx.cpu(), np.int32)

    def copy(self, target: Any, source: Any) -> None:
        with mx.autograd.pause():
            source.copyto(target)

    def shape(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.shape)

    def beside(self, result: Any, given: Any) -> Any:
        context = context_of(given)
        with mx.autograd.pause():
            return result if context == context_of(result) else result.copyto(context)


def context_of(tensor: Any) -> Any:
    return mx.nd.NDArray.context.fget(tensor)  # mx.np's arrays warn of this name


operations = ArrayOperations()
