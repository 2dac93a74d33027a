"""A tiny framework on the simulated GPU. Like torch, it reuses freed memory in stream order."""

import collections
import contextlib
import ctypes
import math
import os
import threading
from ctypes import byref, c_long, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

import hpcdl
from hpcdl.runtime import gpu
from hpcdl.runtime.api import exports
from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.collectives import Collectives
from hpcdl.runtime.ops.operations import DTYPE_CODES, Operations
from hpcdl.selftest.cases import front_ends

device = ctypes.CDLL(os.environ["HPCDL_GPU_LIBRARY"])
device.number.restype = c_long
_free_blocks = collections.defaultdict(list)
_current = threading.local()
index = 0


def choose(gpu_index):
    global index
    index = gpu_index
    device.cudaSetDevice(index)


def number(name, change=0):
    """One of the device's counters or switches."""
    return device.number(name.encode(), c_long(change))


def current_stream(_index=None):
    device.cudaSetDevice(index)
    return getattr(_current, "stream", 0)


def new_stream():
    made = c_void_p()
    device.cudaStreamCreateWithPriority(byref(made), 0, 0)
    return made.value


def set_stream(stream):
    _current.stream = stream


@contextlib.contextmanager
def on_stream(stream):
    before, _current.stream = current_stream(), stream
    yield
    _current.stream = before


def occupy(milliseconds, until="never"):
    device.occupy(c_void_p(current_stream()), until.encode(), c_long(milliseconds))


def synchronize():
    device.cudaStreamSynchronize(c_void_p(current_stream()))


class Block:
    def __init__(self, size, stream):
        self.pool = _free_blocks[size.bit_length(), stream]
        try:
            self.address = self.pool.pop()
        except IndexError:
            made = c_void_p()
            device.cudaMalloc(byref(made), c_size_t(1 << size.bit_length()))
            self.address = made.value

    def __del__(self):
        self.pool.append(self.address)


def allocate(_index, stream, size):
    block = Block(size, stream)
    return block, block.address


class Array:
    """bfloat16 is the upper half of a float32."""

    def __init__(self, shape, dtype, block=None, offset=0):
        self.shape, self.dtype = tuple(shape), dtype
        self.stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
        self.size = math.prod(shape) * self.stored.itemsize
        self.block = block or Block(self.size, current_stream())
        self.offset, self.address = offset, self.block.address + offset

    def __getitem__(self, rows):
        start, stop, _ = rows.indices(self.shape[0])
        offset = self.offset + start * math.prod(self.shape[1:]) * self.stored.itemsize
        return Array((stop - start, *self.shape[1:]), self.dtype, self.block, offset)

    def copy_to(self, address):
        stream = c_void_p(current_stream())
        device.cudaMemcpyAsync(
            c_void_p(address), c_void_p(self.address), c_size_t(self.size), 0, stream
        )

    def tolist(self):
        return self.numpy().tolist()

    def numpy(self):
        values = np.empty(self.shape, self.stored)
        self.copy_to(values.ctypes.data)
        synchronize()
        if self.dtype == "bfloat16":
            return (values.astype("uint32") << 16).view("float32")
        return values


def array(values, dtype="float32"):
    if dtype == "bfloat16":
        bits = np.array(values, "float32").view("uint32")
        host = np.array((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, "uint16")
    else:
        host = np.array(values, dtype)
    made = Array(host.shape, dtype)
    device.upload(
        c_void_p(made.address), host.tobytes(), c_size_t(made.size), c_void_p(current_stream())
    )
    return made


framework = SimpleNamespace(current_stream=current_stream, allocate=allocate)


class ArrayOperations(Operations):
    """NumPy arrays stay on the CPU, so that groups can mix the two."""

    on_cpu = arrays.operations

    def readable(self, tensor):
        return tensor

    writable = readable

    def describe(self, source, target):
        if isinstance(source, np.ndarray):
            return self.on_cpu.describe(source, target)
        gpu.use(index)
        code = DTYPE_CODES[source.dtype]
        return source.address, target.address, code, source.shape, framework, index

    def empty(self, like, shape):
        return Array(shape, like.dtype) if isinstance(like, Array) else np.empty(shape, like.dtype)

    def from_buffer(self, buffer, like, shape):
        if isinstance(like, np.ndarray):
            return self.on_cpu.from_buffer(buffer, like, shape)
        return Array(shape, like.dtype, buffer)

    def from_splits(self, splits, like):
        return array(splits, "int64")

    def copy(self, target, source):
        source.copy_to(target.address)

    def shape(self, tensor):
        return tensor.shape


_collectives = Collectives(ArrayOperations())
api = SimpleNamespace(
    **{
        name: getattr(_collectives, name, None) or getattr(hpcdl, name)
        for name in [*exports.__all__, *arrays.__all__]
    }
)


class SimulatedGpu(front_ends.FrontEnd):
    """This framework, for the self-test's cases."""

    on_gpu = True

    def __init__(self):
        self.api = api
        self.dtypes = [
            *front_ends.PLAIN,
            *front_ends.COMPLEX,
            *front_ends.WIDE_UNSIGNED,
            "bfloat16",
        ]

    tensor = staticmethod(array)
    copy = ArrayOperations().copy

    def strided(self, values, dtype):
        """There are no strides, but there are slices at odd addresses."""
        return [array(np.concatenate([values[:1], values]), dtype)[1:]]

    def values(self, tensor):
        return tensor.numpy()

    def dtype(self, tensor):
        return tensor.dtype

    def versions(self):
        return {"gpu": "simulated", "gpus": 2}

    def delay(self):
        occupy(200)

    def side_stream(self):
        return on_stream(new_stream())

    def empty_cache(self):
        device.cudaDeviceSynchronize()
        for pool in _free_blocks.values():
            while pool:
                device.cudaFree(c_void_p(pool.pop()))

    @contextlib.contextmanager
    def capturing(self):
        synchronize()
        device.begin_capture(c_void_p(current_stream()))
        yield
        assert device.end_capture(c_void_p(current_stream())) & 1, "the capture was spoiled"
