"""The copies of state dicts that an elastic state keeps."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from hpcdl.torch.state_dicts import is_plain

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
        and is_plain(old)
        and is_plain(new)
        and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    )
