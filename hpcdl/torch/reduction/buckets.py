"""Divides gradients into buckets, and sends a group of them as one allreduce."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hpcdl.runtime import session
from hpcdl.runtime.ops.handles import Pending
from hpcdl.runtime.ops.operations import PROMPT
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training import float16
from hpcdl.torch.compression import (
    BF16Compressor,
    FP16Compressor,
    NoneCompressor,
    is_wide,
    largest_magnitudes,
)
from hpcdl.torch.gpu import note_use
from hpcdl.torch.reduction.edits import ChangeWatch
from hpcdl.torch.reduction.parameters import Gradients, Slot
from hpcdl.torch.tensors import operations

# The smallest and the largest size to aim at. A GPU pays more for each operation.
_NETWORK_BYTES, _GPU_BYTES = (1 << 20, 8 << 20), (2 << 20, 25 << 20)


@dataclass(eq=False)
class Bucket:
    """Gradients of one dtype and device that travel during the backward pass."""

    slots: list[Slot]
    gpu: int | None
    missing: int = 0
    """How many have yet to arrive in this pass."""
    streams: set[int] = field(default_factory=set)
    """Those on which the others have arrived."""
    pending: Pending | None = None
    watch: ChangeWatch | None = None


def plan_buckets(arrivals: Gradients, process_set: ProcessSet, wanted_bytes: int) -> list[Bucket]:
    """In the order of arrival, and without the last one, which has nothing to overlap with.

    Buckets shrink towards the end, so that the rest of the pass can hide each.
    """
    on_cpu = all(each.is_cpu for each in arrivals.values())
    hosts = session.current().hosts
    if on_cpu and not wanted_bytes and len({hosts[rank] for rank in process_set.ranks}) == 1:
        return []  # shared memory takes the cores that the backward pass needs, and copies cost
    least, most = (wanted_bytes,) * 2 if wanted_bytes else _NETWORK_BYTES if on_cpu else _GPU_BYTES
    buckets: list[Bucket] = []
    filling: dict[object, tuple[Bucket, int, int]] = {}
    later_bytes = 0
    for slot, gradient in reversed(arrivals.items()):
        kind, size = (gradient.dtype, gradient.device), gradient.nbytes
        bucket, filled, limit = filling.get(kind, (None, 0, 0))
        if bucket is None or filled >= limit or filled + size > 2 * limit:
            bucket = Bucket([], gradient.get_device() if gradient.is_cuda else None)
            filled, limit = 0, min(max(later_bytes // 2, least), most)
            buckets.append(bucket)
        bucket.slots.append(slot)
        filling[kind], later_bytes = (bucket, filled + size, limit), later_bytes + size
    return buckets[:0:-1]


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
        pending = self.send(name, list(copies), [True] * len(copies))

        def finish(_: object) -> Any:
            note_use(flat)
            return pending.wait()

        return Pending(pending.handle, finish)

    def send(self, name: str, tensors: list[Tensor], compresses: list[bool]) -> Pending:
        """In place, unless compressed. The result is the totals."""
        if self.compression is NoneCompressor:
            return self._allreduce(name, tensors)
        if self.compression in (FP16Compressor, BF16Compressor):
            narrow = [self._narrowed(t.detach()) if c else t for t, c in zip(tensors, compresses)]
            return self._allreduce(name, narrow)
        packed = [
            self.compression.compress(each.detach()) if chosen else (each, None)
            for each, chosen in zip(tensors, compresses)
        ]
        pending = self._allreduce(name, [each for each, _ in packed])

        def decompress(_: object) -> list[Tensor]:
            for total in (totals := pending.wait()):
                note_use(total)
            return [
                self.compression.decompress(total, context) if chosen else total
                for total, (_, context), chosen in zip(totals, packed, compresses)
            ]

        return Pending(pending.handle, decompress)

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

    def _allreduce(self, name: str, tensors: list[Tensor]) -> Pending:
        factors = 1 / self.predivide_factor, self.predivide_factor
        pending: Pending = operations.allreduce(
            tensors, name, self.op, *factors, self.process_set, PROMPT, in_place=True, single=False
        )
        return pending
