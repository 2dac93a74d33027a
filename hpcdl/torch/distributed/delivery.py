"""Where the results of an asynchronous call are put into the caller's GPU tensors.

That is a stream of its own. On the caller's, all later kernels would wait for the collective.

The tensors are held until the caller's stream has waited, and can then be reused at once. With
`record_stream`, the allocator would take new memory for each call while the GPU lags the host.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from hpcdl.runtime.ops.handles import Pending
from hpcdl.torch.gpu import uses_noted_in


@functools.cache
def _stream_on(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


class GpuDelivery:
    def __init__(self, outputs: list[Tensor]) -> None:
        self._held: list[Tensor] = []
        self.device = outputs[0].device
        self._outputs, self._stream = outputs, _stream_on(self.device)
        self._callers_stream = torch.cuda.current_stream(self.device)
        # The outputs may still be in use, and the core does not know those that it does not fill.
        self.event = self._callers_stream.record_event()

    @staticmethod
    def of(outputs: list[Tensor]) -> GpuDelivery | None:
        on_gpu = [output for output in outputs if output.is_cuda]
        return GpuDelivery(on_gpu) if on_gpu else None

    @contextlib.contextmanager
    def running(self, pending: Pending) -> Iterator[None]:
        stream, used = self._stream, [*self._outputs]
        stream.wait_event(self.event)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(stream), uses_noted_in(used):
                yield
            used += tree_flatten(pending.handle.hand_over_gpu_tensors())[0]
        finally:
            self.event = stream.record_event()
            self._held = [each for each in used if _is_dense_on_gpu(each)]

    def has_ended(self) -> bool:
        if ended := bool(self.event.query()):
            self._held = []
        return ended

    def precede_current_stream(self) -> None:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self.event)
        if stream == self._callers_stream:
            self._held = []
        self._leave_to_the_allocator()

    def _leave_to_the_allocator(self) -> None:
        held, self._held = self._held, []
        for tensor in held:
            tensor.record_stream(self._stream)

    __del__ = _leave_to_the_allocator


def _is_dense_on_gpu(thing: object) -> bool:
    return isinstance(thing, Tensor) and thing.is_cuda and not thing.is_sparse
