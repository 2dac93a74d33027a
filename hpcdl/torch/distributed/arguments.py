"""Reads the arguments of a group's methods, each of which torch binds in several forms.

The long form takes lists of tensors and `opts`. In the short ones a tensor stands alone, and the
root, the op or the timeout takes the place of `opts` or is given by name.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any, TypeVar, Union

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")
Timeout = Union[timedelta, float, None]

_UNSET = timedelta(milliseconds=-1)
_FOR_EVER_SECONDS = 1 << 30
_OPS = (dist.ReduceOp, type(dist.ReduceOp.SUM))


def lone(given: Any, by_name: Tensor | None = None) -> list[Tensor]:
    """One tensor, in a list."""
    if by_name is not None:
        return [by_name]
    # Asking whether it is a Tensor would go through that class's metaclass, which is slow.
    if isinstance(given, (list, tuple)):
        return [only(given)]
    if given is None:
        raise TypeError("a tensor is missing")
    return [given]


def only(items: list[T] | tuple[T, ...]) -> T:
    if len(items) != 1:
        raise ValueError(f"hpcdl takes one tensor from each rank here, not {len(items)}")
    return items[0]


def nested(given: Any) -> list[list[Tensor]]:
    return [list(given)] if given and not isinstance(given[0], (list, tuple)) else given


def joined(given: Any) -> list[Tensor]:
    return [tensor for each in nested(given) for tensor in each]


def reduction_of(opts: Any, op: Any = None) -> Any:
    if op is None:
        op = getattr(opts, "reduceOp", None)
    if op is None:
        return dist.ReduceOp.SUM if opts is None else _checked(opts)
    return op


def _checked(op: Any) -> Any:
    if type(op) not in _OPS:
        raise TypeError(f"expected options or a ReduceOp, not {op!r}")
    return op


def root_of(opts: Any, root: int | None) -> int:
    if root is None:
        return 0 if opts is None else int(getattr(opts, "rootRank", opts))
    return root


def timeout_of(opts: Any, timeout: Timeout) -> float:
    """In seconds, or 0 for none."""
    if timeout is None:
        timeout = getattr(opts, "timeout", opts)
        if not isinstance(timeout, (timedelta, float)) or timeout == _UNSET:
            return 0
    return seconds_of(timeout)


def seconds_of(timeout: Timeout) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout or 0
    return max(0, min(seconds, _FOR_EVER_SECONDS))
