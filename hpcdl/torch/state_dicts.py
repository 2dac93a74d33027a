"""Walks and broadcasts state dicts, which are tensors inside dictionaries and lists."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from hpcdl.runtime import session
from hpcdl.runtime.ops.objects import broadcast_object
from hpcdl.runtime.ops.operations import BLOCKING
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.tensors import operations


@dataclass
class _Blank:
    """Stands for a tensor while the rest of a state dict travels as a pickle."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """A fused optimizer takes its state to lie as the parameter does."""
    dtype: torch.dtype
    is_cpu: bool


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """Where a received state belongs: on the GPU of these, if any is on one."""
    return next((each.device for each in tensors if not each.is_cpu), torch.device("cpu"))


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def replace_each(value: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return replacement(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, each in value.items():  # not update(), with which a Counter adds
            result[key] = replace_each(each, kind, replacement)
        return result
    if type(value) in (list, tuple):
        return type(value)(replace_each(each, kind, replacement) for each in value)
    return value


def find_each(value: Any, kind: type) -> list[Any]:
    """What `replace_each` would replace. A container may hold itself."""
    found, seen, unvisited = [], set(), [value]
    while unvisited:
        if isinstance(each := unvisited.pop(), kind):
            found.append(each)
        elif (isinstance(each, dict) or type(each) in (list, tuple)) and id(each) not in seen:
            seen.add(id(each))
            unvisited += reversed(list(each.values()) if isinstance(each, dict) else each)
    return found


def broadcast_state_dict(
    value: Any, root_rank: int, device: torch.device, name: str, process_set: ProcessSet
) -> Any:
    """The root's value. What it has on a GPU arrives on `device`."""
    is_root = session.current_place().rank == root_rank
    tensors: list[Tensor] = []

    def take_out(tensor: Tensor) -> Any:
        if not is_plain(tensor):
            return tensor.detach().cpu()
        strides = torch.empty_like(tensor, device="meta").stride()
        tensors.append(_in_order_of(strides, tensor.detach()))
        return _Blank(tuple(tensor.shape), strides, tensor.dtype, tensor.is_cpu)

    def make_room(blank: _Blank) -> Tensor:
        place = "cpu" if blank.is_cpu else device
        room = torch.empty_strided(blank.shape, blank.strides, dtype=blank.dtype, device=place)
        tensors.append(_in_order_of(blank.strides, room))
        return room

    outline = replace_each(value, Tensor, take_out) if is_root else None
    outline = broadcast_object(outline, root_rank, name, process_set)
    received = value if is_root else replace_each(outline, _Blank, make_room)
    for on_host in (True, False):
        # As bytes, which any dtype can be.
        group = [_bytes_of(each) for each in tensors if each.is_cpu == on_host and each.numel()]
        if group:
            operations.broadcast(group, root_rank, name, process_set, BLOCKING, True, False)
    return received


def _in_order_of(strides: tuple[int, ...], tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def _bytes_of(tensor: Tensor) -> Tensor:
    # Not view(-1), which leaves a single element whatever stride it has.
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
