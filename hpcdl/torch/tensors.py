"""PyTorch's tensors, as the core needs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpcdl import _core
from hpcdl.runtime import gpu
from hpcdl.runtime.ops.handles import Layout
from hpcdl.runtime.ops.operations import DTYPE_CODES, LARGEST_GUESS_BYTES, Description, Operations
from hpcdl.torch.gpu import cuda, is_native, note_thread, note_use

_CODES = {getattr(torch, name): code for name, code in DTYPE_CODES.items() if hasattr(torch, name)}
_REAL_CODES = {dtype: code for dtype, code in _CODES.items() if not dtype.is_complex}
_STRIDED, _CONTIGUOUS = torch.strided, torch.contiguous_format


def read_plain(tensors: Iterable[Any]) -> _core.PlainTensors | None:
    """A shortcut for a group that the core can take as it lies. It needs torch 2.10."""
    return _core.PlainTensors.read([*tensors], (Tensor, torch.nn.Parameter))


class TensorOperations(Operations[Tensor]):
    def readable(self, tensor: Any) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise ValueError(f"expected a torch.Tensor, not {type(tensor)}")
        if tensor.layout is not _STRIDED:
            raise ValueError(f"expected a dense tensor, not one with layout {tensor.layout}")
        if not tensor.is_cpu:
            note_thread()
            if not is_native(tensor.device):
                return self.readable(tensor.detach().cpu())
        if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    writable = readable

    def describe(self, source: Tensor, target: Tensor) -> Description:
        code = _CODES.get(source.dtype)
        if code is None:
            raise ValueError(f"hpcdl cannot carry tensors of {source.dtype}")
        address = source.data_ptr()
        output = address if target is source else target.data_ptr()
        if source.is_cpu:
            return address, output, code, source.shape, 0, 0
        index = source.get_device()
        gpu.use(index)
        return address, output, code, source.shape, cuda, index

    def describe_plain(self, tensor: Any) -> Description | None:
        if (
            isinstance(tensor, Tensor)
            and tensor.is_cpu
            and tensor.layout is _STRIDED
            and (code := _REAL_CODES.get(tensor.dtype)) is not None
            and tensor.is_contiguous()
            and not tensor.is_neg()
        ):
            address = tensor.data_ptr()
            return address, address, code, tensor.shape, 0, 0
        return None

    def describe_all_plain(self, tensors: Sequence[Any]) -> _core.PlainTensors | None:
        plain = read_plain(tensors)
        if plain is not None and not tensors[0].is_cpu:
            if not is_native(tensors[0].device):
                return None
            note_thread()
            plain.framework, plain.gpu = cuda, tensors[0].get_device()
            gpu.use(plain.gpu)
        return plain

    def layout_of(self, tensor: Any) -> Layout | None:
        if not isinstance(tensor, Tensor) or tensor.layout is not _STRIDED:
            return None
        unit, address = tensor.element_size(), tensor.data_ptr()
        strides = tuple(unit * step for step in tensor.stride())
        return (address, unit, tuple(tensor.shape), strides) if address else None

    def empty(self, like: Tensor, shape: tuple[int, ...]) -> Tensor:
        return like.new_empty(shape)

    def empty_like(self, tensor: Tensor) -> Tensor:
        # A contiguous tensor may still have any stride where its length is 1.
        return torch.empty_like(tensor, memory_format=_CONTIGUOUS)

    def room_for(self, source: Tensor, times: int) -> Tensor:
        if type(source) is not Tensor:  # or the result's type would depend on the peers' rows
            return source
        shape = [*source.shape]
        if not shape or not source.is_cpu or source.nbytes * times >= LARGEST_GUESS_BYTES:
            return source
        shape[0] *= times
        return source.new_empty(*shape)  # torch parses these faster than a tuple

    def from_buffer(
        self, buffer: _core.Buffer | Tensor, like: Tensor, shape: tuple[int, ...]
    ) -> Tensor:
        if 0 in shape:
            return like.new_empty(shape)
        flat = (
            buffer.view(like.dtype)
            if isinstance(buffer, Tensor)
            else torch.frombuffer(buffer, dtype=like.dtype)
        )
        # Detached, since autograd forbids changing a view that a custom function has returned.
        return flat.view(shape).detach()

    def from_splits(self, splits: list[int], like: Any) -> Tensor:
        small = max(splits) < 2**31
        device = like.device if isinstance(like, Tensor) else "cpu"
        return torch.tensor(splits, dtype=torch.int32 if small else torch.int64, device=device)

    def copy(self, target: Tensor, source: Tensor) -> None:
        # Through .data, which like the core's own writes leaves autograd's version alone.
        target.data.copy_(source)
        note_use(source)

    def beside(self, result: Tensor, given: Tensor) -> Tensor:
        if given.is_cpu:
            return result
        note_use(result)
        return result.to(given.device)

    def shape(self, tensor: Tensor) -> tuple[int, ...]:
        return tensor.shape


operations = TensorOperations()
