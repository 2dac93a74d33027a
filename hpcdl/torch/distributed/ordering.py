"""A call that uses the memory of an unfinished one comes after it, as on NCCL's one stream.

The core would fuse the two, or refuse the second. It cannot order them itself, since inputs are
copied before it has them, and results after.
"""

from __future__ import annotations

import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from hpcdl.torch.distributed.work import Task, Work

Tensors = list[Tensor]


@dataclass(eq=False)
class _Use:
    storage: int
    start: int
    end: int
    writes: bool
    device: torch.device
    work: Work | None = None
    event: Any = None
    """Takes the place of `work` once that is on a GPU's stream."""


# Of the process and not a session: a GPU's stream may still use a tensor after shutdown().
_lock = threading.RLock()
_uses: dict[int, dict[_Use, None]] = {}
"""By storage."""
_on_streams: deque[_Use] = deque()


class Queue:
    """Starts calls in their order. One that has to wait holds up the rest, but not the caller."""

    def __init__(self, callbacks: ThreadPoolExecutor) -> None:
        self._callbacks = callbacks
        self._held: deque[tuple[Work, Callable[[], Task], list[_Use], bool]] = deque()

    def await_turn(self, inputs: Tensors, outputs: Tensors) -> None:
        """For a blocking call, which nothing can overtake."""
        if _uses or self._held:
            uses = _uses_of(inputs, outputs)
            with _lock:
                earlier, last_held = self._predecessors(uses)
            _follow(earlier, last_held)

    def start(self, make: Callable[[], Task], inputs: Tensors, outputs: Tensors) -> Work:
        uses = _uses_of(inputs, outputs)
        if _uses or self._held:
            with _lock:
                earlier, last_held = self._predecessors(uses)
                must_wait = last_held is not None or any(use.work is not None for use in earlier)
                # A GPU's call belongs on the caller's thread and stream.
                if must_wait and all(each.is_cpu for each in inputs + outputs):
                    return self._hold(make, uses, earlier)
            _follow(earlier, last_held)
        work = Work(make(), self._callbacks)
        _note(work, uses)
        return work

    def _predecessors(self, uses: list[_Use]) -> tuple[list[_Use], Work | None]:
        earlier = [other for use in uses for other in _conflicts(use)]
        return earlier, self._held[-1][0] if self._held else None

    def _hold(self, make: Callable[[], Task], uses: list[_Use], earlier: list[_Use]) -> Work:
        work = Work(None, self._callbacks)
        _note(work, uses)
        self._held.append((work, make, earlier, torch.is_inference_mode_enabled()))
        if len(self._held) == 1:
            threading.Thread(target=self._start_held, name="hpcdl-queue", daemon=True).start()
        return work

    def _start_held(self) -> None:
        while True:
            work, make, earlier, inference = self._held[0]
            _follow(earlier)
            with torch.inference_mode(inference), torch.no_grad():
                work._start_late(make)
            with _lock:
                self._held.popleft()
                if not self._held:
                    return


def _uses_of(inputs: Tensors, outputs: Tensors) -> list[_Use]:
    uses = []
    for index, tensor in enumerate((*inputs, *outputs)):
        writes = index >= len(inputs)
        if tensor.layout is not torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
            uses.append(_Use(id(tensor), 0, 1, writes, tensor.device))
        elif span := tensor.numel():
            if not tensor.is_contiguous():
                span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
            start, unit = tensor.data_ptr(), tensor.element_size()
            storage = start - int(tensor.storage_offset()) * unit
            uses.append(_Use(storage, start, start + span * unit, writes, tensor.device))
    return uses


def _conflicts(use: _Use) -> list[_Use]:
    return [
        other
        for other in _uses.get(use.storage, ())
        if other.start < use.end and use.start < other.end and (use.writes or other.writes)
    ]


def _follow(earlier: list[_Use], last_held: Work | None = None) -> None:
    if last_held is not None:
        last_held._await_start()
    for use in earlier:
        if (work := use.work) is not None:
            work._await_end()
        if (event := use.event if work is None else work._gpu_event()) is not None:
            torch.cuda.current_stream(use.device).wait_event(event)


def _note(work: Work, uses: list[_Use]) -> None:
    def end() -> None:
        event = work._gpu_event()
        with _lock:
            for use in uses:
                use.event, use.work = event, None
                _forget(use) if event is None else _on_streams.append(use)

    with _lock:
        while _on_streams and _on_streams[0].event.query():
            _forget(_on_streams.popleft())
        for use in uses:
            use.work = work
            _uses.setdefault(use.storage, {})[use] = None
    if not work._when_ended(end):
        end()


def _forget(use: _Use) -> None:
    del _uses[use.storage][use]
    if not _uses[use.storage]:
        del _uses[use.storage]
