"""Sends gradients: a group of dense ones as one allreduce, compressed if that is wanted."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpcdl.common.errors import CollectiveError
from hpcdl.runtime.ops.handles import Pending
from hpcdl.runtime.ops.operations import PROMPT
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training import float16
from hpcdl.runtime.training.gradients import naming_tensors
from hpcdl.torch.compression import (
    BF16Compressor,
    FP16Compressor,
    NoneCompressor,
    is_wide,
    largest_magnitudes,
)
from hpcdl.torch.gpu import note_use
from hpcdl.torch.reduction.parameters import Gradients, Slot
from hpcdl.torch.sparse import sparse_allreduce_under_join, start_sparse_allreduce
from hpcdl.torch.tensors import operations

Transfer = tuple[Pending, list[Slot], Gradients]
"""An allreduce, whose gradients are in it, and those of them that are to take its totals."""


@dataclass(frozen=True)
class Sender:
    process_set: ProcessSet
    op: int
    compression: Any
    predivide_factor: float

    def send_copies(self, name: str, gradients: list[Tensor]) -> Pending:
        """The core never sees the gradients themselves. The result is the totals."""
        with torch.no_grad():
            flat = torch._utils._flatten_dense_tensors(gradients)  # type: ignore[no-untyped-call]
            flat = self._narrowed(flat).to(copy=len(gradients) == 1)  # one alone is only viewed
            copies = torch._utils._unflatten_dense_tensors(flat, gradients)  # type: ignore[no-untyped-call]
        pending = self.send(name, list(copies), [True] * len(copies), PROMPT)

        def finish(_: object) -> Any:
            note_use(flat)
            return pending.wait()

        return Pending(pending.handle, finish)

    def send(
        self, name: str, tensors: list[Tensor], compresses: Iterable[bool], urgency: int
    ) -> Pending:
        """In place, unless compressed. The result is the totals."""
        if self.compression is NoneCompressor:
            return self._allreduce(name, tensors, urgency)
        if self.compression in (FP16Compressor, BF16Compressor):
            narrow = [self._narrowed(t.detach()) if c else t for t, c in zip(tensors, compresses)]
            return self._allreduce(name, narrow, urgency)
        compresses = list(compresses)
        packed = [
            self.compression.compress(each.detach()) if chosen else (each, None)
            for each, chosen in zip(tensors, compresses)
        ]
        pending = self._allreduce(name, [each for each, _ in packed], urgency)

        def decompress(_: object) -> list[Tensor]:
            for total in (totals := pending.wait()):
                note_use(total)
            return [
                self.compression.decompress(total, context) if chosen else total
                for total, (_, context), chosen in zip(totals, packed, compresses)
            ]

        return Pending(pending.handle, decompress)

    def reduce_sparse(self, name: str, parameter: Tensor, dimensions: int, joined: bool) -> None:
        """A gradient that is dense has been reduced as such."""
        total = parameter.grad
        assert total is not None
        how = total, name, self.op, self.process_set
        if not total.is_sparse:
            parameter.grad = total.to_sparse(dimensions)
        elif joined:
            parameter.grad = sparse_allreduce_under_join(*how).coalesce()
        else:
            parameter.grad = start_sparse_allreduce(*how, PROMPT).wait().coalesce()

    def incompressible(self, gradients: Gradients, warns: bool) -> list[Slot]:
        """Those that float16 would spoil. To warn of single lost values makes a GPU's host wait."""
        if self.compression is not FP16Compressor:
            return []
        wide = {s: g for s, g in gradients.items() if is_wide(g) and not g.is_sparse and g.numel()}
        how = self.op, 1 / self.predivide_factor, self.process_set
        found = []
        for (slot, each), largest in zip(wide.items(), largest_magnitudes([*wide.values()])):
            if float16.escapes(largest, *float16.growth_and_shrinkage(*how, each.is_cuda)):
                found.append(slot)
            elif "zero" in float16.unreported and (warns or each.is_cpu) and math.isfinite(largest):
                FP16Compressor.compress(each.detach())
        return found

    def _narrowed(self, tensor: Tensor) -> Tensor:
        if self.compression is FP16Compressor:
            return tensor.half() if is_wide(tensor) else tensor
        return BF16Compressor.compress(tensor)[0] if self.compression is BF16Compressor else tensor

    def _allreduce(self, name: str, tensors: list[Tensor], urgency: int) -> Pending:
        factors = 1 / self.predivide_factor, self.predivide_factor
        pending: Pending = operations.allreduce(
            tensors, name, self.op, *factors, self.process_set, urgency, True, False
        )
        return pending


def receive(transfers: list[Transfer], labels: dict[Slot, str]) -> None:
    """Empties the list, so that each copy is freed as soon as it can be."""
    try:
        while transfers:
            pending, slots, wanted = transfers.pop(0)
            with naming_tensors(slots, lambda slot: repr(labels.get(slot))):
                totals = pending.wait()
            targets = list(map(wanted.get, slots, totals))
            if any(map(operator.is_not, targets, totals)):
                into, of = zip(*(pair for pair in zip(targets, totals) if pair[0] is not pair[1]))
                with torch.no_grad():
                    torch._foreach_copy_(into, of)
    finally:
        for pending, _, _ in transfers:  # none may go on writing, or keep its name
            with contextlib.suppress(CollectiveError):
                pending.wait()
