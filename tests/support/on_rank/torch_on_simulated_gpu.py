"""Importing this makes hpcdl take a CPU build of torch for a CUDA one.

Floating-point tensors pass for GPU tensors, and the host stands for all of torch's streams. hpcdl's
own stream still runs late, so a result that is used without waiting for it is wrong.
"""

import contextlib
import importlib
from types import SimpleNamespace

import simulated_gpu
import torch

import hpcdl.torch.gpu
import hpcdl.torch.reduction.fingerprint
import hpcdl.torch.tensors

if not hpcdl.is_initialized():
    simulated_gpu.choose(importlib.import_module("harness").RANK)
simulated_gpu.number("all memory is on the device", 1)
simulated_gpu.number("the host is the framework's stream", 1)

_stream = SimpleNamespace(
    cuda_stream=0,
    record_event=lambda: SimpleNamespace(query=lambda: True, synchronize=lambda: None),
    wait_event=lambda _: None,
)
torch.cuda.current_stream = torch.cuda.default_stream = lambda _: _stream
torch.cuda.Stream.__new__ = lambda *_, **__: _stream
torch.cuda.device = lambda _: contextlib.nullcontext()
torch.cuda.ExternalStream = lambda handle, _: SimpleNamespace(
    **{**vars(_stream), "cuda_stream": handle}
)
torch.cuda.stream = lambda stream: simulated_gpu.on_stream(stream.cuda_stream)
torch.cuda.set_device = lambda _: None
torch._C._cuda_getCurrentRawStream = simulated_gpu.current_stream
torch.cuda.memory_reserved = lambda _: 0
torch.cuda.is_initialized = lambda: True
torch.cuda.current_device = lambda: simulated_gpu.index

torch.Tensor.is_cuda = property(torch.Tensor.is_floating_point)
torch.Tensor.is_cpu = property(lambda tensor: not tensor.is_floating_point())
torch.Tensor.get_device = lambda _: simulated_gpu.index
torch.Tensor.record_stream = lambda *_: None
_future_init = torch.futures.Future.__init__
torch.futures.Future.__init__ = lambda future, devices=None: _future_init(future)


def _allocate(_index, _stream, size):
    memory = torch.empty(size, dtype=torch.uint8)
    return memory, memory.data_ptr()


hpcdl.torch.gpu.cuda.allocate = _allocate
hpcdl.torch.tensors.is_native = hpcdl.torch.reduction.fingerprint.is_native = lambda _: True
