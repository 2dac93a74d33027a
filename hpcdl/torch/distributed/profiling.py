"""Shows a group's calls in `torch.profiler`, under names like Gloo's and NCCL's."""

from __future__ import annotations

import functools
import threading
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from hpcdl.torch.distributed.work import Work

_autograd: Any = torch._C._autograd
is_profiling: Callable[[], bool] = _autograd._profiler_enabled

_lock = threading.RLock()
_open: set[torch.futures.Future[None]] = set()
"""Each ends an event, from any thread."""


def profiled(name: str, tensors: list[Tensor], start: Callable[[], dist.Work]) -> dist.Work:
    """The event lasts until the result is there. For GPU tensors, it covers only the call."""
    event = _autograd._record_function_with_args_enter(f"hpcdl:{name}", *tensors)
    work = None
    try:
        work = start()
        return work
    finally:
        # Other profilers, and Kineto on a GPU, pair a start with the next end on the same thread.
        is_kineto = _autograd._profiler_type().name == "KINETO"
        if isinstance(work, Work) and is_kineto and all(each.is_cpu for each in tensors):
            _end_with(work, event)
        else:
            _autograd._record_function_with_args_exit(event)


def _end_with(work: Work, event: Any) -> None:
    _end_all_when_profilers_stop()
    ending: torch.futures.Future[None] = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(event, ending)
    with _lock:
        _open.add(ending)
    if not work._when_ended(functools.partial(_end, ending)):
        _end(ending)


def _end(ending: torch.futures.Future[None]) -> None:
    with _lock:
        if ending in _open:
            _open.remove(ending)
            ending.set_result(None)


@functools.cache
def _end_all_when_profilers_stop() -> None:
    """An event that ended later would be written to memory that the profiler has freed."""
    profiler: Any = torch.autograd.profiler
    disable = profiler._disable_profiler

    def end_all_and_disable() -> Any:
        with _lock:
            for ending in list(_open):
                _end(ending)
            return disable()

    profiler._disable_profiler = end_all_and_disable
