"""Reduces an optimizer's gradients, starting on each as soon as the backward pass has made it.

Between exchanges, the true gradient is the average (or sum) of the ranks' `.grad`. Averaging a
total again leaves it as it is, so more may be accumulated on top at any time. A sum's total is
first divided among the ranks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from hpcdl.runtime.handles import Pending
from hpcdl.runtime.operations import BATCHED, Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.compression import FP16Compressor, NoneCompressor, escapes_float16
from hpcdl.torch.exchange import Exchange, Exchanger
from hpcdl.torch.parameters import Slot
from hpcdl.torch.sparse import start_sparse_allreduce
from hpcdl.torch.tensors import operations

# A parameter's flag. Between these lies a sparse gradient's number of sparse dimensions.
_UNUSED, _DENSE, _UNCOMPRESSED = 0, 254, 255


class GradientReducer(Exchanger):
    def __init__(
        self,
        process_set: ProcessSet,
        passes_per_step: int,
        wait: bool,
        op: int,
        compression: Any,
        predivide_factor: float,
        sparse_as_dense: bool,
    ) -> None:
        super().__init__(process_set, passes_per_step, wait)
        self.op = op
        self.slots: list[Slot] = []
        self._compression = compression
        self._scales = (1 / predivide_factor, predivide_factor)
        self._sparse_as_dense = sparse_as_dense

    def before_accumulation(self, slot: Slot) -> None:
        if slot.sent is not None and slot.parameter.grad is slot.sent:
            slot.parameter.grad = None
            slot.set_aside = True

    def after_accumulation(self, slot: Slot) -> None:
        if not self.has_peers():
            return
        slot.has_news = True
        if self.note_gradient() and slot.pending is None and not self.is_mid_exchange():
            gradient = slot.parameter.grad
            if gradient is not None and not gradient.is_sparse:
                self._send(slot, gradient)

    def is_busy(self) -> bool:
        return self.is_mid_exchange() or any(slot.pending for slot in self._owned())

    def note_step(self) -> None:
        for slot in self._owned():
            if slot.was_reduced():
                gradient = slot.parameter.grad
                slot.version_at_step = -1 if gradient is None else gradient._version

    def forget_exchange(self) -> None:
        super().forget_exchange()
        for slot in self._owned():
            if slot.pending is not None:
                slot.pending.handle.poll()  # frees the name
            slot.sent = slot.pending = None
            slot.set_aside = slot.needs_full_precision = False

    def exchange(self, stepping: bool) -> Exchange:
        slots = list(self.slots)
        flags = bytearray(self._offer(slot, stepping) for slot in slots)
        flags.append(any(slot.has_news for slot in self._owned() if slot.pending))
        rank_is_late = yield from self.pool(flags, stepping)

        used = [(slot, flag) for slot, flag in zip(slots, flags) if flag != _UNUSED]
        for slot, flag in used:
            if slot.pending is None:
                self._contribute(slot, flag)
        for slot, flag in used:
            assert slot.pending is not None and slot.sent is not None
            yield slot.pending
            if flag == _UNCOMPRESSED:
                slot.pending = self._allreduce(slot.sent, slot.name)
                yield slot.pending
            self._receive(slot, flag)
        return rank_is_late or bool(flags[-2])

    def _owned(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.owner is self]

    def _offer(self, slot: Slot, stepping: bool) -> int:
        """Sends the gradient if it has news, and returns its flag."""
        if slot.owner is not self:
            return _UNUSED
        if slot.pending is None:
            gradient = slot.parameter.grad
            if gradient is None or not (slot.has_news or (stepping and self._set_by_hand(slot))):
                slot.has_news = False
                return _UNUSED
            if gradient.is_sparse:
                return gradient.sparse_dim()
            self._send(slot, gradient)
        return _UNCOMPRESSED if slot.needs_full_precision else _DENSE

    def _set_by_hand(self, slot: Slot) -> bool:
        """Whether a gradient that no backward pass has touched may differ between ranks."""
        return not slot.holds_total() or slot.version_at_step is not None

    def _contribute(self, slot: Slot, flag: int) -> None:
        """Takes part with whatever this rank has, which may be nothing."""
        parameter = slot.parameter
        self._share_total(slot)
        gradient = parameter.grad
        if flag >= _DENSE or self._sparse_as_dense:
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            parameter.grad = dense
            self._send(slot, dense, check_range=False)
            return
        if gradient is None:
            indices = torch.empty((flag, 0), dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty((0, *parameter.shape[flag:]))
            gradient = torch.sparse_coo_tensor(
                indices, values, parameter.shape, check_invariants=False
            )
        parameter.grad = slot.sent = gradient
        slot.has_news = False
        slot.pending = start_sparse_allreduce(
            gradient, slot.name, self.op, self.process_set, BATCHED
        )

    def _share_total(self, slot: Slot) -> None:
        """An average needs nothing done."""

    def _allreduce(self, tensor: Tensor, name: str) -> Pending:
        pending: Pending = operations.allreduce(
            [tensor], name, self.op, *self._scales, self.process_set, BATCHED, True, True
        )
        return pending

    def _send(self, slot: Slot, gradient: Tensor, check_range: bool = True) -> None:
        slot.has_news = False
        compression = self._compression
        if compression is NoneCompressor:
            slot.pending, slot.sent = self._allreduce(gradient, slot.name), gradient
            return
        growth = len(self.process_set.ranks) if self.op == Sum else 1
        slot.needs_full_precision = (
            check_range and compression is FP16Compressor and escapes_float16(gradient, growth)
        )
        # Other ranks may have sent it compressed already, so that has to be matched in any case.
        stand_in = torch.zeros_like(gradient) if slot.needs_full_precision else gradient.detach()
        packed, context = compression.compress(stand_in)
        reducing = self._allreduce(packed, slot.name)
        slot.sent = gradient
        slot.pending = Pending(
            reducing.handle, lambda _: compression.decompress(reducing.wait(), context)
        )

    def _receive(self, slot: Slot, flag: int) -> None:
        assert slot.pending is not None and slot.sent is not None
        parameter, sent, total = slot.parameter, slot.sent, slot.pending.wait()
        later, set_aside = parameter.grad, slot.set_aside
        slot.sent = slot.pending = None
        slot.set_aside = slot.needs_full_precision = False
        if later is not sent and not set_aside:
            raise AssertionError(
                f"the gradient of {slot.name} was replaced or zeroed while it was being reduced; "
                "call optimizer.synchronize() on all ranks first"
            )
        if flag < _DENSE:
            total = total.coalesce() if total.is_sparse else total.to_sparse(flag)
        elif total is not sent:
            sent.data.copy_(total)
            total = sent
        if total is not later:
            parameter.grad = total
        slot.mark_total(total)
        if set_aside and later is not None:
            self._share_total(slot)
            parameter.grad = later + total if total.is_sparse else total.data.add_(later)


class SumReducer(GradientReducer):
    """Summing a total again would multiply it, so here it matters what is one."""

    def _set_by_hand(self, slot: Slot) -> bool:
        if slot.version_at_step is None:
            return not slot.was_reduced()  # else it was derived from the total, as by clipping
        gradient = slot.parameter.grad
        assert gradient is not None
        if slot.holds_total() and gradient._version == slot.version_at_step:
            return False
        slot.mark_total(None)
        return True

    def before_accumulation(self, slot: Slot) -> None:
        super().before_accumulation(slot)
        if self.has_peers():
            self._share_total(slot)

    def _share_total(self, slot: Slot) -> None:
        if slot.holds_total():
            assert slot.parameter.grad is not None
            slot.parameter.grad.detach().div_(len(self.process_set.ranks))
            slot.mark_total(None)
            slot.has_news = True
