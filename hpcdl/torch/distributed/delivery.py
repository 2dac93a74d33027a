"""Where the results of an asynchronous call are put into the caller's GPU tensors.

That is a stream of its own. On the caller's, all later kernels would wait for the collective.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


@functools.cache
def _stream_on(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]


class GpuDelivery:
    def __init__(self, outputs: list[Tensor]) -> None:
        self.device = outputs[0].device
        self._outputs = outputs
        # The outputs may still be in use, and the core does not know those that it does not fill.
        self._event = torch.cuda.current_stream(self.device).record_event()

    @staticmethod
    def of(outputs: list[Tensor]) -> GpuDelivery | None:
        on_gpu = [output for output in outputs if output.is_cuda]
        return GpuDelivery(on_gpu) if on_gpu else None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        stream = _stream_on(self.device)
        stream.wait_event(self._event)
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield
        for output in self._outputs:
            if not output.is_sparse:
                output.record_stream(stream)
        self._event = stream.record_event()

    def has_ended(self) -> bool:
        return bool(self._event.query())

    def precede_current_stream(self) -> None:
        torch.cuda.current_stream(self.device).wait_event(self._event)
