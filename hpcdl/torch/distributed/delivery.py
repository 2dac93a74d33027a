"""Where the results of an asynchronous call are put into the caller's GPU tensors.

That is a stream of its own. On the caller's, all later kernels would wait for the collective.

The tensors are held until the caller's stream has waited, and can then be reused at once. With
`record_stream`, the allocator would take new memory for each call while the GPU lags the host.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hpcdl.runtime.handles import Pending
from hpcdl.torch.gpu import uses_noted_in


@functools.cache
def _stream_on(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


def _leave_to_the_allocator(tensors: list[Tensor], stream: Any) -> None:
    for tensor in tensors:
        tensor.record_stream(stream)


class GpuDelivery:
    def __init__(self, outputs: list[Tensor]) -> None:
        self.device = outputs[0].device
        self._outputs = outputs
        self._callers_stream = torch.cuda.current_stream(self.device)
        self._held: list[tuple[Pending, Any]] = []
        # The outputs may still be in use, and the core does not know those that it does not fill.
        self._event = self._callers_stream.record_event()

    @staticmethod
    def of(outputs: list[Tensor]) -> GpuDelivery | None:
        on_gpu = [output for output in outputs if output.is_cuda]
        return GpuDelivery(on_gpu) if on_gpu else None

    @contextlib.contextmanager
    def running(self, pending: Pending) -> Iterator[None]:
        stream = _stream_on(self.device)
        stream.wait_event(self._event)
        used = [output for output in self._outputs if not output.is_sparse]
        guard: Any = weakref.finalize(self, _leave_to_the_allocator, used, stream)
        guard.atexit = False
        with torch.cuda.device(self.device), torch.cuda.stream(stream), uses_noted_in(used):
            yield
        self._event = stream.record_event()
        self._held.append((pending, guard))

    def has_ended(self) -> bool:
        return bool(self._event.query())

    def precede_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._event)
        held, self._held = self._held, []
        for pending, guard in held:
            if stream == self._callers_stream:
                pending.handle.wait()  # so that the core need not hold the tensors either
                guard.detach()
            else:
                guard()
