"""Counts what the program reduces itself, once it has an optimizer with op=Sum."""

from __future__ import annotations

import functools
from typing import Any, Callable

from torch import Tensor

from hpcdl.runtime import double_sums
from hpcdl.runtime.operations import BATCHED
from hpcdl.torch.tensors import operations


@functools.cache
def count_allreduces() -> None:
    """Only from then on, since a small allreduce takes just a few microseconds."""
    for name in ("allreduce", "allreduce_in_place"):
        setattr(operations, name, _counting(getattr(operations, name)))


def _counting(allreduce: Callable[..., Any]) -> Callable[..., Any]:
    def count_and_reduce(given: Any, *args: Any, **kwargs: Any) -> Any:
        result = allreduce(given, *args, **kwargs)
        urgency = args[5] if len(args) > 5 else kwargs["urgency"]
        if urgency != BATCHED:  # as the optimizers' own are
            tensors = [given] if isinstance(given, Tensor) else given
            double_sums.note_allreduce(sum(each.numel() for each in tensors))
        return result

    return count_and_reduce
