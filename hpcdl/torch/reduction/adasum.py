"""With Adasum each rank steps on its own gradients, and the ranks then combine their updates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hpcdl.common.errors import CollectiveError
from hpcdl.runtime.ops.operations import BLOCKING, Adasum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training.gradients import naming_tensors
from hpcdl.torch.reduction.parameters import gradients_of
from hpcdl.torch.reduction.voting import Vote, Voter
from hpcdl.torch.tensors import operations


class UpdateReducer(Voter):
    """Gradients stay local. Ranks only tell each other of an overflow, for the loss scaler."""

    op = Adasum

    def __init__(
        self, process_set: ProcessSet, passes_per_step: int, wait: bool, compression: Any
    ) -> None:
        super().__init__(process_set, passes_per_step, wait)
        self._compression = compression

    def _values(self) -> list[Tensor]:
        return [g._values() if g.is_sparse else g for g in gradients_of(self.slots).values()]

    def _offer(self, stepping: bool) -> int:
        # All are launched before the first is read, which waits for the GPU.
        finite = [] if stepping else [each.isfinite().all() for each in self._values()]
        return not all(finite)

    def _exchange(self, most: Vote, differs: Vote, stepping: bool) -> None:
        if most.gradients:
            # A scaler that skipped the step on one rank only would leave the others waiting.
            for each in self._values():
                each.detach().fill_(float("inf"))

    def step(self, local_step: Callable[[], Any]) -> Any:
        if not self.has_peers():
            return local_step()
        self.raise_if_stopped()
        self.note_use()
        trained = {
            self.labels[slot]: parameter
            for slot in self.slots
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
        how = f"{self.name} updates", Adasum, 1.0, 1.0, self.process_set, BLOCKING, True, False
        with naming_tensors(list(trained), repr):
            totals = operations.allreduce([update for update, _ in packed], *how) if packed else ()
        return map(self._compression.decompress, totals, (context for _, context in packed))
