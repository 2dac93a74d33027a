"""Copies and broadcasts of state dicts, which are tensors inside dictionaries and lists."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hpcdl.runtime import lifecycle
from hpcdl.runtime.objects import broadcast_object
from hpcdl.runtime.operations import BLOCKING
from hpcdl.runtime.process_sets import global_process_set
from hpcdl.torch.functions import _Blank, _replace
from hpcdl.torch.tensors import operations

_IMMUTABLE = (int, float, bool, str, type(None))


def snapshot(value: Any, old: Any = None) -> Any:
    """A deep copy. It is written into the tensors of `old` where they fit, to allocate nothing."""
    if isinstance(value, Tensor):
        if is_lazy(value):
            raise ValueError("a lazy module must have seen input before it goes into a state")
        return old.copy_(value.detach()) if _fits(old, value) else value.detach().clone()
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, dict):
        before, result = old if isinstance(old, dict) else {}, copy.copy(value)
        for key, each in value.items():
            result[key] = snapshot(each, before.get(key))
        return result
    if type(value) in (list, tuple):
        olds = old if type(old) is type(value) and len(old) == len(value) else [None] * len(value)
        return type(value)(map(snapshot, value, olds))
    return copy.deepcopy(value)


def _fits(old: Any, new: Tensor) -> bool:
    return (
        type(old) is Tensor
        and _is_plain(old)
        and _is_plain(new)
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    )


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def on_cpu(value: Any) -> Any:
    return _replace(value, Tensor, lambda tensor: tensor.detach().cpu())


def broadcast(value: Any, source: int, device: torch.device) -> Any:
    """The source's value. What it has on a GPU arrives on `device`."""
    is_source = lifecycle.rank() == source
    tensors: list[Tensor] = []

    def take_out(tensor: Tensor) -> Any:
        if not _is_plain(tensor):
            return tensor.detach().cpu()
        tensors.append(tensor.detach())
        return _Blank(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    def make_room(blank: _Blank) -> Tensor:
        place = "cpu" if blank.is_cpu else device
        tensors.append(torch.empty(blank.shape, dtype=blank.dtype, device=place))
        return tensors[-1]

    name = "hpcdl.elastic.state"
    outline = _replace(value, Tensor, take_out) if is_source else None
    outline = broadcast_object(outline, source, name)
    received = value if is_source else _replace(outline, _Blank, make_room)
    for on_host in (True, False):
        # As bytes, which any dtype can be.
        group = [_bytes_of(each) for each in tensors if each.is_cpu == on_host and each.numel()]
        if group:
            operations.broadcast(group, source, name, global_process_set, BLOCKING, True, False)
    return received


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
