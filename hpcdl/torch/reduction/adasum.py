"""With Adasum each rank steps on its own gradients, and the ranks then combine their updates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hpcdl.common.errors import CollectiveError
from hpcdl.runtime.ops.operations import Adasum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.reduction.exchange import Exchange, Exchanger
from hpcdl.torch.reduction.parameters import Slot


class UpdateReducer(Exchanger):
    """Gradients stay local. Ranks only tell each other of an overflow, for the loss scaler."""

    op = Adasum

    def __init__(
        self, process_set: ProcessSet, passes_per_step: int, wait: bool, compression: Any
    ) -> None:
        super().__init__(process_set, passes_per_step, wait)
        self._compression = compression

    def before_accumulation(self, slot: Slot, parameter: Tensor) -> None:
        pass

    def release_latest(self) -> None:
        pass

    def after_accumulation(self, slot: Slot) -> None:
        if self.has_peers():
            self.note_gradient()

    def exchange(self, stepping: bool) -> Exchange:
        gradients = [slot.gradient() for slot in self.slots]
        values = [
            each._values() if each.is_sparse else each for each in gradients if each is not None
        ]
        # All are launched before the first is read, which waits for the GPU.
        finite = [] if stepping else [each.isfinite().all() for each in values]
        flags = bytearray([not all(finite)])
        rank_is_late = yield from self.pool(flags, [], stepping)
        if flags[0]:
            # A scaler that skipped the step on one rank only would leave the others waiting.
            for each in values:
                each.detach().fill_(float("inf"))
        return rank_is_late

    def step(self, local_step: Callable[[], Any]) -> Any:
        if not self.has_peers():
            return local_step()
        self.raise_if_stopped()
        self.note_use()
        trained = {
            label: parameter
            for slot, label in self.labels.items()
            if (parameter := slot.parameter()) is not None and parameter.requires_grad
            if not is_lazy(parameter)
        }
        starts = [parameter.detach().clone() for parameter in trained.values()]
        loss = local_step()
        with torch.no_grad():
            try:
                totals = self._combine(trained, starts)
            except CollectiveError:
                for parameter, start in zip(trained.values(), starts):
                    parameter.copy_(start)  # or this rank would keep an update of its own
                raise
            for parameter, start, total in zip(trained.values(), starts, totals):
                parameter.copy_(start.add_(total))
        return loss

    def _combine(self, trained: dict[str, Tensor], starts: list[Tensor]) -> Iterator[Tensor]:
        """Waits for all ranks' updates, and then decompresses one at a time."""
        self.synchronize()
        packed = [
            self._compression.compress(parameter - start)
            for parameter, start in zip(trained.values(), starts)
        ]
        pending = [
            self.pool_tensor(update, f"update of {label}", Adasum)
            for label, (update, _) in zip(trained, packed)
        ]
        totals = [each.wait() for each in pending]
        return map(self._compression.decompress, totals, (context for _, context in packed))
