"""Lets a CUDA build of PyTorch compute on the simulated GPU, by swapping its kernels for the CPU's.

All else is PyTorch's own: streams, events, the caching allocator, futures and autograd's threads.
A kernel runs when its stream has caught up, and declares its tensors to the race detector.
"""

import ctypes
import functools
import os
import warnings
from ctypes import c_size_t, c_void_p

import torch
from torch._C._dynamo import eval_frame
from torch.utils._pytree import tree_map_only

_device = ctypes.CDLL(os.environ["HPCDL_GPU_LIBRARY"])
_device.behind.restype = c_void_p
_library = torch.library.Library("aten", "IMPL")
_LAUNCH_NO_KERNEL = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    "_local_scalar_dense",
}
# These pick a kernel by the device, and have none of their own under the CUDA key.
_COMPOSITES = ("convolution", "convolution_backward")
_SPARSE_KERNELS = (
    *("_coalesce", "add.Tensor", "add_.Tensor", "add.out", "mul.Tensor", "mul_.Tensor"),
    *("sparse_mask", "cat"),
)


def number(name, change=0):
    return _device.number(name.encode(), ctypes.c_long(change))


def _stream_of(tensor):
    return c_void_p(torch._C._cuda_getCurrentRawStream(tensor.get_device()))


def _on_cpu(tensor, writes, name):
    """The same memory, as the next kernel on the current stream finds it."""
    if not tensor.is_cuda:
        return tensor
    if tensor.is_sparse:
        parts = (_on_cpu(part, False, name) for part in (tensor._indices(), tensor._values()))
        return _sparse_like(tensor, *(part.clone() for part in parts))
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    span = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride()))
    address, size = c_void_p(tensor.data_ptr()), span * tensor.element_size()
    with torch.cuda.device(tensor.device):
        _device.touch(_stream_of(tensor), address, c_size_t(size), writes, name.encode())
        _device.catch_up(_stream_of(tensor))
    memory = (ctypes.c_char * size).from_address(_device.behind(address))
    alias = torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def _sparse_like(model, indices, values):
    coalesced = model.is_coalesced()
    with torch.device(values.device):
        made = torch.sparse_coo_tensor(indices, values, model.shape, check_invariants=False)
    return made._coalesced_(coalesced)


def _on_gpu(result, device, name):
    if result.is_sparse:
        parts = (_on_gpu(part, device, name) for part in (result._indices(), result._values()))
        return _sparse_like(result, *parts)
    made = torch.empty_like(result, device=device)
    _on_cpu(made, True, name).copy_(result)
    return made


def _generator_for(given):
    """A CPU's generator that continues the GPU's sequence."""
    if given.device.type == "cpu":
        return given
    given.set_offset(given.get_offset() + 4)
    return torch.Generator().manual_seed(hash((given.initial_seed(), given.get_offset())))


def _run(operator, *arguments, **options):
    schema, name = operator._schema, operator.name()
    devices, written = [], {}

    def translate(declared, value):
        writes = declared.alias_info is not None and declared.alias_info.is_write

        def one(given):
            if isinstance(given, torch.Generator):
                return _generator_for(given)
            if isinstance(given, torch.device):
                devices.insert(0, given)
                return torch.device("cpu")
            devices.extend([given.device] if given.is_cuda else [])
            alias = _on_cpu(given, writes, name)
            if writes:
                written[id(alias)] = alias, given
            return alias

        return tree_map_only((torch.Tensor, torch.device, torch.Generator), one, value)

    declared = {argument.name: argument for argument in schema.arguments}
    arguments = [translate(*pair) for pair in zip(schema.arguments, arguments)]
    options = {key: translate(declared[key], value) for key, value in options.items()}
    # A number that was passed for a tensor arrives as a number, which not every overload takes.
    has_number = any(
        str(each.type) == "Tensor" and not isinstance(value, torch.Tensor)
        for each, value in zip(schema.arguments, arguments)
    )
    results = (operator.overloadpacket if has_number else operator)(*arguments, **options)

    for alias, given in written.values():
        if given.is_sparse:
            given.copy_(_on_gpu(alias, given.device, name))
        elif alias.shape != given.shape:
            _on_cpu(given.resize_(alias.shape), True, name).copy_(alias)
        if "_foreach_" in name and "_amp_" not in name and not given.is_inference():
            torch.autograd.graph.increment_version(given)  # which these kernels do themselves

    def hand_back(result):
        if id(result) in written:
            return written[id(result)][1]
        return _on_gpu(result, devices[0], name)

    return tree_map_only(torch.Tensor, hand_back, results)


def _copy(target, source, non_blocking=False):
    _on_cpu(target, True, "aten::copy_").copy_(_on_cpu(source, False, "aten::copy_"))
    if target.is_cuda != source.is_cuda and not non_blocking:
        torch.cuda.current_stream((target if target.is_cuda else source).device).synchronize()
    return target


def _sleep(cycles):
    stream = c_void_p(torch.cuda.current_stream().cuda_stream)
    _device.occupy(stream, b"never", ctypes.c_long(cycles // 1_000_000))


def _plainly(kernel):
    """Out of sight of the program's default device, autograd and torch.compile."""

    def run(*arguments, **options):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            return kernel(*arguments, **options)

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(run.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return run


def _replace(name, key):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    _library.impl(name, _plainly(functools.partial(_run, operator)), key)


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            space, _, name = qualified.partition("::")
            if space == "aten" and name.partition(".")[0] not in {*_LAUNCH_NO_KERNEL, *_COMPOSITES}:
                _replace(name, "CUDA")
        for name in _COMPOSITES:
            _replace(name, "CUDA")
        for name in _SPARSE_KERNELS:
            _replace(name, "SparseCUDA")
        _library.impl("copy_", _plainly(_copy), "CUDA")
    torch.backends.cudnn.enabled = False
    torch.cuda._sleep = _sleep
