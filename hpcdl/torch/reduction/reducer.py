"""Reduces an optimizer's gradients, starting on each while the backward pass goes on.

Between exchanges, the true gradient is the average (or sum) of the ranks' `.grad`. Averaging a
total again leaves it as it is, so more may be accumulated on top at any time. A sum's total is
first divided among the ranks.
"""

from __future__ import annotations

import math
from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor

from hpcdl.common.errors import MismatchError, StoppedError
from hpcdl.runtime import session
from hpcdl.runtime.ops.handles import Pending
from hpcdl.runtime.ops.operations import BATCHED, Average, Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training import float16
from hpcdl.runtime.training.checksums import bounds, ranks_differ
from hpcdl.runtime.training.gradients import second_sum_error
from hpcdl.torch.compression import FP16Compressor, NoneCompressor, escapes_float16, is_wide
from hpcdl.torch.gpu import cuda, note_use
from hpcdl.torch.reduction import by_hand, review
from hpcdl.torch.reduction.aliasing import may_share_storage, separate_gradients
from hpcdl.torch.reduction.exchange import Exchange, Exchanger
from hpcdl.torch.reduction.fingerprint import fingerprint
from hpcdl.torch.reduction.parameters import Slot
from hpcdl.torch.sparse import sparse_allreduce_under_join, start_sparse_allreduce
from hpcdl.torch.tensors import operations

# A parameter's flag. Between these lies a sparse gradient's number of sparse dimensions.
_UNUSED, _DENSE, _UNCOMPRESSED = 0, 254, 255
# Small gradients are submitted in bursts. One by one, each would find the CPU's caches cold.
_BURST_ELEMENTS = 1 << 20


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
        self._compression = compression
        self._prescale, self._postscale = 1 / predivide_factor, predivide_factor
        self._sparse_as_dense = sparse_as_dense
        self._latest: dict[Slot, None] = {}
        self._latest_elements = 0
        self._latest_stream: tuple[int, int] | None = None
        """The GPU and the stream on which autograd accumulated the latest gradients."""
        self._divisor = 1.0
        """Turns a total into this rank's share of it."""
        self._steps = 0
        self._wants_review = self._waits_for_late_rank = False
        self._problem: Exception | None = None
        if op == Sum:
            by_hand.note_sums()

    def before_accumulation(self, slot: Slot, parameter: Tensor) -> None:
        if session.active is None and (slot.has_news or slot.pending):
            self.forget_exchange()
            if parameter.grad is None or not fingerprint(parameter.grad):
                slot.note_discard()
        stream = None
        if parameter.is_cuda:
            stream = (index := parameter.get_device()), cuda.current_stream(index)
        if slot in self._latest:
            self._release_on_own_stream(may_send=False)
        elif self._latest_elements >= _BURST_ELEMENTS or stream != self._latest_stream:
            self._release_on_own_stream(may_send=True)
        self._latest_stream = stream
        self._latest_elements += parameter.numel()
        slot.is_fresh = parameter.grad is None
        if slot.is_fresh:
            if slot.total or slot.keeps or slot.has_news or slot.sent is not None:
                slot.note_discard()
        elif slot.sent is not None or (slot.total and (slot.keeps or self._divisor != 1)):
            slot.if_accumulating(self._make_room)

    def after_accumulation(self, slot: Slot) -> None:
        if self.has_peers():
            slot.has_news, slot.total = True, None
            self._latest[slot] = None
            self.note_gradient()

    def release_latest(self, may_send: bool = True) -> None:
        other = self._other_stream()
        self._release_on_own_stream(may_send)
        if other is not None:  # autograd has joined its streams already
            cuda.follow(*other)

    def _other_stream(self) -> tuple[int, int] | None:
        own = self._latest_stream if self._latest else None
        return own if own is not None and own[1] != cuda.current_stream(own[0]) else None

    def _release_on_own_stream(self, may_send: bool) -> None:
        """A gradient is sent no sooner than the next one arrives, or the pass ends.

        Only then have the program's own hooks run, and has autograd let go of its own reference,
        so that any other is a tensor which the reduction must not write to.
        """
        if (other := self._other_stream()) is not None:
            with cuda.on_stream(*other):
                return self._release_on_own_stream(may_send)
        slots, self._latest, self._latest_elements = self._latest, {}, 0
        may_send = may_send and self.may_send_early()
        with self.deferring_stop():
            for slot in slots:
                parameter = slot.parameter()
                gradient = None if parameter is None else parameter.grad
                if parameter is None or gradient is None or gradient.is_sparse:
                    continue
                if slot.is_fresh and may_share_storage(gradient):
                    parameter.grad = gradient = gradient.clone()
                if may_send and slot.pending is None:
                    self._send(slot, gradient)

    def is_busy(self) -> bool:
        return self.is_mid_exchange() or bool(self._latest or self._in_flight())

    def raise_if_left_unreduced(self) -> None:
        """After `shutdown()`, an optimizer steps alone, but only on gradients made since."""
        if session.active is not None or len(self.process_set.ranks) < 2:
            return
        self.forget_exchange()
        for slot in self.slots:
            if slot.has_news and slot.gradient() is not None:
                raise StoppedError(
                    f"step() failed because shutdown() came before the gradient of '{slot.name}' "
                    "was reduced; to train on alone, call optimizer.zero_grad() first"
                )

    def note_step(self) -> None:
        self._steps += 1
        for slot in self.slots:
            if slot.owner is self:
                slot.keeps = False
                if self.op == Sum and slot.total and (gradient := slot.gradient()) is not None:
                    slot.mark_total(gradient)  # the step may have changed it

    def forget_exchange(self) -> None:
        super().forget_exchange()
        self._problem, self._waits_for_late_rank = None, False
        for slot in self.slots:
            if slot.owner is self:
                slot.abort_flight()

    def forget_step(self) -> None:
        super().forget_step()
        self._latest, self._latest_elements, self._divisor = {}, 0, 1.0
        self._wants_review, self._problem = False, None

    def exchange(self, stepping: bool) -> Exchange:
        slots = self.slots
        unsent: list[Slot] = []
        flags = bytearray([self._offer(slot, stepping, unsent) for slot in slots])
        set_by_hand = (slot.gradient() for slot in unsent if stepping and not slot.has_news)
        votes = by_hand.vote([*set_by_hand]) if self.op == Sum else []
        if unsent:
            self._send_late(unsent)
        if self._compression is FP16Compressor:
            self._check_ranges_on_gpu()
            flags = bytearray(
                _UNCOMPRESSED if slot.needs_full_precision and flag else flag
                for slot, flag in zip(slots, flags)
            )
        flags.append(self._wants_review)
        flags.append(any(slot.has_news or slot.abandoned for slot in self._in_flight()))
        own = [slot for slot in slots if slot.owner is self]
        compares = stepping and not self._wants_review
        numbers = [*bounds(review.checksum_of_totals(own) if compares else None), *votes]
        self._wants_review = False
        rank_is_late = yield from self.pool(flags, numbers, stepping)
        needs_review, has_more = flags[len(slots) : len(slots) + 2]
        needs_review |= ranks_differ(*numbers[:2])
        if votes and self.present > 1 and by_hand.were_summed(numbers[2:]):
            self._problem = second_sum_error()
        size = len(self.process_set.ranks)
        self._divisor = {Average: self.present / size, Sum: self.present}.get(self.op, 1)

        used = {slot: flag for slot, flag in zip(slots, flags) if flag != _UNUSED}
        edited = (yield from self._review(slots, used, stepping)) if needs_review else {}
        self._waits_for_late_rank = rank_is_late
        used.update(edited)
        missing = [slot for slot in used if slot.pending is None]
        separate_gradients([_parameter_of(slot) for slot in missing])
        for slot in missing:
            yield from self._contribute(slot, used[slot], compress=slot not in edited)
        for slot, flag in used.items():
            assert slot.pending is not None and slot.sent is not None
            if flag == _UNCOMPRESSED:
                yield slot.pending  # even if it is done: only the wait frees its name
                slot.pending = self._allreduce(slot.sent, slot.name)
        for slot, flag in used.items():
            assert slot.pending is not None
            if not slot.pending.handle.succeeded():  # most have, and yielding is not free
                yield slot.pending
            self._receive(slot, flag)
        if self._problem is not None:
            raise self._problem  # only now, so that no operation is left half done
        return rank_is_late or bool(has_more)

    def _in_flight(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.pending is not None and slot.owner is self]

    def _offer(self, slot: Slot, stepping: bool, unsent: list[Slot]) -> int:
        """Returns the gradient's flag, and adds it to `unsent` if it has yet to start."""
        if slot.owner is not self:
            return _UNUSED
        parameter = slot.parameter()
        gradient = None if parameter is None else parameter.grad
        if gradient is None:
            slot.note_discard()
        if slot.dropped:
            self._wants_review = True
        if slot.pending is not None:
            return _DENSE
        if gradient is None:
            return _UNUSED
        if not slot.has_news:
            if slot.keeps and slot.total is not None:
                self._wants_review |= slot.was_edited(gradient)
                return _UNUSED
            # After a step, whatever a gradient holds is the rank's own, except an untouched sum.
            if not stepping or (self.op == Sum and slot.total and not slot.was_edited(gradient)):
                return _UNUSED
            slot.total = None
        if gradient.is_sparse:
            return gradient.sparse_dim()
        unsent.append(slot)
        return _DENSE

    def _send_late(self, slots: list[Slot]) -> None:
        parameters = [_parameter_of(slot) for slot in slots]
        separate_gradients(parameters)
        for slot, parameter in zip(slots, parameters):
            assert parameter.grad is not None
            self._send(slot, parameter.grad)

    def _check_ranges_on_gpu(self) -> None:
        """For all gradients at once, since it makes the host wait."""
        unread = {slot: slot.largest for slot in self._in_flight() if slot.largest is not None}
        if not unread:
            return
        magnitudes = torch.stack([*unread.values()])
        growth, shrinkage = self._growth_and_shrinkage(magnitudes)
        for slot, largest in zip(unread, magnitudes.tolist()):
            slot.needs_full_precision = float16.escapes(largest, growth, shrinkage)
            slot.largest = None

    def _is_routine_step(self) -> bool:
        """Steps 1, 2, 4, 8 and so on."""
        return self._steps & (self._steps + 1) == 0

    def _review(
        self, slots: list[Slot], used: dict[Slot, int], stepping: bool
    ) -> Generator[Pending, None, dict[Slot, int]]:
        """Returns the flags of the totals that have to be reduced again."""
        own = [slot for slot in slots if slot.owner is self]
        findings = review.examine(own, stepping, self._waits_for_late_rank)
        mine = [findings.get(slot, review.Finding()) for slot in slots]
        table = torch.tensor(mine, dtype=torch.int64, device="cpu")
        yield self.pool_tensor(table, "review")
        edited = {}
        for slot, finding in zip(slots, map(review.Finding._make, table.tolist())):
            if isinstance(self._problem, MismatchError):
                break
            if finding.kept and finding.dropped:
                self._problem = MismatchError(review.discarded_unevenly(slot.name))
            elif finding.differs() and finding.unseen:
                self._problem = MismatchError(review.edited_too_early(slot.name))
            elif (
                finding.differs()
                and self.op == Sum
                and (slot in used or not (yield from self._differs_by_rounding(slot, finding)))
            ):
                self._problem = MismatchError(review.sum_edited_unevenly(slot.name))
            elif finding.differs() and slot not in used:
                edited[slot] = finding.sparse_dim or _DENSE
        return edited

    def _differs_by_rounding(
        self, slot: Slot, finding: review.Finding
    ) -> Generator[Pending, None, bool]:
        """A norm, and so clipping, can depend on a rank's CPU and its number of threads."""
        if finding.sparse_dim:
            return False
        parameter = _parameter_of(slot)
        values = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.detach()
        values = torch.view_as_real(values) if values.is_complex() else values
        extremes = torch.stack([values, -values])
        yield self.pool_tensor(extremes, "extremes")
        return bool(extremes.sum(0).max() <= torch.finfo(values.dtype).eps ** 0.5 * extremes.max())

    def _make_room(self, slot: Slot) -> None:
        """Gets `.grad` ready for more to be accumulated."""
        parameter = _parameter_of(slot)
        if slot.sent is None:
            self._share_total(slot)
        elif parameter.grad is slot.sent:
            parameter.grad = None
            slot.set_aside = slot.is_fresh = True

    def _share_total(self, slot: Slot) -> None:
        """Whatever the program has made of a total, as by clipping, still counts as one."""
        gradient = slot.gradient()
        if slot.total is None or gradient is None or not self.has_peers():
            return
        edited = slot.was_edited(gradient)
        if self.op == Sum or (edited and slot.keeps):
            number = fingerprint(gradient)
            if edited and not number:  # zeroed
                slot.note_discard()
            if self.op == Sum:
                slot.fingerprint, self._wants_review = number, True
        if self._divisor != 1:
            slot.withheld = gradient.detach() * (1 - 1 / self._divisor)
            gradient.detach().div_(self._divisor)
        slot.total, slot.has_news = None, True

    def _contribute(self, slot: Slot, flag: int, compress: bool) -> Generator[Pending, None, None]:
        """Takes part with whatever this rank has, which may be nothing."""
        parameter = _parameter_of(slot)
        if slot.keeps and slot.total is not None and parameter.grad is not None:
            slot.mark_total(parameter.grad)  # any edit has been reviewed
        self._share_total(slot)
        gradient = parameter.grad
        if flag >= _DENSE or self._sparse_as_dense:
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            parameter.grad = dense
            self._send(slot, dense, check_range=False, compress=compress)
            return
        if gradient is None:
            indices = torch.empty((flag, 0), dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty((0, *parameter.shape[flag:]))
            gradient = torch.sparse_coo_tensor(
                indices, values, parameter.shape, check_invariants=False
            )
        parameter.grad = slot.sent = gradient
        slot.has_news, slot.version = False, gradient._version
        how = (gradient, slot.name, self.op, self.process_set, BATCHED)
        if self.present == len(self.process_set.ranks):
            slot.pending = start_sparse_allreduce(*how)
        else:
            slot.pending = yield from sparse_allreduce_under_join(*how)

    def _allreduce(self, tensor: Tensor, name: str) -> Pending:
        pending: Pending = operations.allreduce_in_place(
            tensor, name, self.op, self._prescale, self._postscale, self.process_set, BATCHED
        )
        return pending

    def _send(
        self, slot: Slot, gradient: Tensor, check_range: bool = True, compress: bool = True
    ) -> None:
        slot.has_news, slot.version = False, gradient._version
        compression = self._compression
        if compression is NoneCompressor or not compress:
            slot.pending, slot.sent = self._allreduce(gradient, slot.name), gradient
            return
        packed, context = self._compress(slot, gradient.detach(), check_range)
        reducing = self._allreduce(packed, slot.name)
        slot.sent, slot.version = gradient, gradient._version  # a compressor may work in place

        def decompress(_: object) -> Any:
            note_use(packed)
            return compression.decompress(reducing.wait(), context)

        slot.pending = Pending(reducing.handle, decompress)

    def _compress(self, slot: Slot, values: Tensor, check_range: bool) -> tuple[Tensor, Any]:
        """Even what float16 cannot hold, since other ranks may have sent theirs compressed."""
        if self._compression is FP16Compressor and is_wide(values) and values.numel():
            # The compressor's search for lost values makes the host wait for each GPU tensor.
            if values.is_cuda and not self._is_routine_step():
                slot.largest = torch.linalg.vector_norm(values, math.inf) if check_range else None
                return values.half(), values.dtype
            if check_range and escapes_float16(values, *self._growth_and_shrinkage(values)):
                slot.needs_full_precision, values = True, torch.zeros_like(values)
        packed: tuple[Tensor, Any] = self._compression.compress(values)
        return packed

    def _growth_and_shrinkage(self, values: Tensor) -> tuple[float, float]:
        return float16.growth_and_shrinkage(
            self.op, self._prescale, self.process_set, values.is_cuda
        )

    def _receive(self, slot: Slot, flag: int) -> None:
        assert slot.pending is not None and slot.sent is not None
        parameter, sent = slot.parameter(), slot.sent
        untouched = sent._version == slot.version or _may_be_a_slice(slot, sent)
        total, set_aside, abandoned = slot.pending.wait(), slot.set_aside, slot.abandoned
        slot.end_flight()
        later = None if parameter is None else parameter.grad
        slot.keeps, slot.fingerprint, slot.withheld = True, None, None
        if abandoned or parameter is None or later is None:
            slot.keeps, slot.dropped = False, True
            return
        if not untouched or (later is not sent and not set_aside):
            self._problem = AssertionError(
                f"the gradient of '{slot.name}' was changed while it was being reduced; "
                "call optimizer.synchronize() on all ranks first"
            )
            return
        if flag < _DENSE:
            total = total.coalesce() if total.is_sparse else total.to_sparse(flag)
        elif total is not sent:
            sent.data.copy_(total)
            total = sent
        if total is not later:
            parameter.grad = total
        slot.mark_total(total)
        if set_aside:
            self._share_total(slot)
            parameter.grad = later + total if total.is_sparse else total.data.add_(later)


def _parameter_of(slot: Slot) -> Tensor:
    parameter = slot.parameter()
    if parameter is None:
        raise ValueError(f"other ranks still train '{slot.name}', which this one has deleted")
    return parameter


def _may_be_a_slice(slot: Slot, sent: Tensor) -> bool:
    """Slices of a buffer share their version, so accumulating into one looks like editing all."""
    is_autograds = slot.is_fresh and not slot.set_aside
    return not sent.is_sparse and not is_autograds and may_share_storage(sent)
