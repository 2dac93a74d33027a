"""Moves an optimizer's gradients from local, perhaps through in flight, to reduced.

Between exchanges, the true gradient is the average (or sum) of the ranks' `.grad`. Averaging a
total again leaves it as it is, so more may be accumulated on top at any time. A sum's total is
first divided among the ranks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcdl.common import settings
from hpcdl.common.errors import CollectiveError, MismatchError, StoppedError
from hpcdl.runtime import session
from hpcdl.runtime.ops.operations import BLOCKING, PROMPT, Average, Max, Sum
from hpcdl.runtime.training.checksums import LARGEST, checksum, ranks_differ
from hpcdl.runtime.training.gradients import naming_tensors, second_sum_error
from hpcdl.torch.gpu import cuda
from hpcdl.torch.reduction import backward, by_hand
from hpcdl.torch.reduction.aliasing import make_writable
from hpcdl.torch.reduction.buckets import Bucket, Sender, plan_buckets
from hpcdl.torch.reduction.drift import DriftCheck
from hpcdl.torch.reduction.edits import ChangeWatch, WriteWatch
from hpcdl.torch.reduction.fingerprint import fingerprint, fingerprints
from hpcdl.torch.reduction.parameters import (
    DISCARDED,
    IN_FLIGHT,
    KEPT,
    LOCAL,
    NO_TOTAL,
    REDUCED,
    Gradients,
    Slot,
    gradients_of,
)
from hpcdl.torch.reduction.table import DENSE, SUM_EDITED_UNEVENLY, UNCOMPRESSED, Table
from hpcdl.torch.reduction.voting import Vote, Voter
from hpcdl.torch.sparse import sparse_allreduce_under_join, start_sparse_allreduce
from hpcdl.torch.tensors import operations

_clock = itertools.count(2)


class GradientReducer(Voter):
    def __init__(
        self, sender: Sender, passes_per_step: int, wait: bool, sparse_as_dense: bool
    ) -> None:
        super().__init__(sender.process_set, passes_per_step, wait)
        self.op, self._sender, self._sparse_as_dense = sender.op, sender, sparse_as_dense
        self._buckets: list[Bucket] = []
        self._planned: list[Slot] = []
        self._latest: list[Slot] = []
        """The gradients that the buckets were planned for, and those of the latest exchange."""
        self._awaited: dict[Slot, Bucket] = {}
        self._offered: Gradients = {}
        self._totals = WriteWatch({})
        self._unfinished: ChangeWatch | None = None
        """On gradients that the program may take for final, and which are not."""
        self._edited_early: list[Slot] = []
        self._stepped = ChangeWatch({})
        """On sums that a step has used. One that is then overwritten is the rank's own term."""
        self._sums: dict[Slot, int] = {}
        """The checksums of sums, just before more was accumulated."""
        self._divisor = 1.0
        """Turns a total into this rank's share of it."""
        self._has_waited_in_step = False
        self._steps = 0
        if self.op == Sum:
            by_hand.note_sums()

    def note_gradient(self, slot: Slot) -> None:
        if backward.current_pass() != self._pass:
            self._enter_pass()
        if not self._listens:
            return
        if slot.gradient() is None:
            slot.is_new = True
        elif slot.state is REDUCED:
            self._share_total(slot)
        slot.state, slot.arrival = LOCAL, next(_clock)
        if self._awaited and (bucket := self._awaited.pop(slot, None)) is not None:
            if bucket.gpu is not None:
                bucket.streams.add(cuda.current_stream(bucket.gpu))
            bucket.missing -= 1
            if not bucket.missing:
                backward.after_accumulation(functools.partial(self._send_early, bucket))

    def note_step(self) -> None:
        self._steps += 1
        self.is_accumulating = False
        self._totals.end()
        for slot in (own := self._own_slots()):
            slot.fate = NO_TOTAL
            if self.op != Sum:
                slot.state = LOCAL
        if self.op == Sum and self.has_peers():
            self._stepped = ChangeWatch(gradients_of(self._in(REDUCED, own)), marks=False)

    def note_zero_grad(self) -> None:
        self._unfinished, self._edited_early, self._sums = None, [], {}
        super().note_zero_grad()

    def is_unfinished(self) -> bool:
        return self._unfinished is not None or self.was_interrupted()

    def raise_if_left_unreduced(self) -> None:
        """After `shutdown()`, an optimizer steps alone, but only on gradients made since."""
        if session.active is None and len(self.process_set.ranks) > 1:
            for slot in gradients_of(slot for slot in self.slots if slot.arrival):
                raise StoppedError(
                    f"step() failed because shutdown() came before the gradient of "
                    f"'{self.labels[slot]}' was reduced; to train on alone, call "
                    "optimizer.zero_grad() first"
                )

    def start_afresh(self) -> None:
        super().start_afresh()
        for bucket in self._buckets:
            if bucket.pending is not None:
                bucket.pending.handle.poll()  # frees the name
        for slot in self._in(IN_FLIGHT, self._own_slots()):
            slot.state = LOCAL
        self._buckets, self._planned, self._latest, self._awaited = [], [], [], {}
        self._has_waited_in_step = False

    def _succeed(self, older: Voter) -> None:
        super()._succeed(older)
        if isinstance(older, GradientReducer):
            self._buckets, older._buckets = older._buckets, []
            self._planned, self._latest = older._planned, older._latest
            self._divisor, self._stepped = older._divisor, older._stepped

    def _own_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if slot.owner is self]

    @staticmethod
    def _in(state: str, slots: Iterable[Slot]) -> list[Slot]:
        return [slot for slot in slots if slot.state is state]

    def _begin_pass(self) -> None:
        if not self.has_peers():
            for slot in self.slots if session.active is None else ():
                if slot.arrival and (
                    (own := slot.gradient()) is None or not fingerprint(own.cpu())
                ):
                    slot.discard()
            return
        self._look_for_edits()
        numbers = self._examine_totals(self._own_slots(), all_of_them=self.op == Sum)
        if self.op == Sum:
            self._sums.update(numbers)
        self._awaited = {}
        # A rank that has joined cannot tell if it has left a stale bucket behind.
        if self.passes + 1 >= self.passes_per_step and self.present == len(self.process_set.ranks):
            for bucket in self._buckets:
                if bucket.pending is None:
                    bucket.missing, bucket.streams = len(bucket.slots), set()
                    self._awaited.update(dict.fromkeys(bucket.slots, bucket))

    def _send_early(self, bucket: Bucket) -> None:
        gradients = gradients_of(bucket.slots)
        if len(gradients) < len(bucket.slots) or any(g.is_sparse for g in gradients.values()):
            return
        if bucket.gpu is not None:
            for stream in bucket.streams - {cuda.current_stream(bucket.gpu)}:
                cuda.follow(bucket.gpu, stream)
        with self.deferring_stop():
            self._send_bucket(bucket, [*gradients.values()])
            bucket.watch = ChangeWatch(gradients)
            for slot in gradients:
                slot.state = IN_FLIGHT

    def _send_bucket(self, bucket: Bucket, terms: list[Tensor]) -> None:
        name = f"{self.name} bucket {self._buckets.index(bucket)}"
        bucket.pending = self._sender.send_copies(name, terms)

    def _leave_unfinished(self) -> None:
        self._offered = {}
        self._look_for_edits()
        arrived = (slot for slot in self._own_slots() if slot.arrival)
        self._unfinished = ChangeWatch(gradients_of(arrived))

    def _look_for_edits(self) -> None:
        """To gradients that have yet to be reduced."""
        for bucket in self._buckets:
            if bucket.watch is not None:
                for slot in bucket.watch.changed(self._in(IN_FLIGHT, bucket.slots)):
                    slot.state = LOCAL
        if self._unfinished is not None:
            changed, self._unfinished = self._unfinished.changed(self.slots), None
            self._edited_early += [slot for slot, number in changed.items() if number]

    def _examine_totals(self, slots: list[Slot], all_of_them: bool) -> dict[Slot, int]:
        """Notes discards, and returns the checksums of the totals that may have been changed."""
        slots = [slot for slot in slots if slot.state is REDUCED or slot.fate == KEPT]
        totals = gradients_of(slots)
        for slot in slots if len(totals) < len(slots) else ():
            if slot not in totals:
                slot.discard()
        totals = {slot: each for slot, each in totals.items() if slot.state is REDUCED}
        totals = totals if all_of_them else self._totals.suspects(totals)
        numbers = dict(zip(totals, fingerprints(totals.values())))
        for slot, number in numbers.items():
            if not number and slot.fate == KEPT:
                slot.fate = DISCARDED
        return numbers

    def _share_total(self, slot: Slot) -> None:
        """Whatever the program has made of a total, as by clipping, still counts as one."""
        if self._divisor != 1 and (total := slot.gradient()) is not None:
            total.detach().div_(self._divisor)
        slot.state = LOCAL

    def _offer(self, stepping: bool) -> int:
        self._awaited = {}
        self._look_for_edits()
        own = self._own_slots()
        if stepping and self.op == Sum:
            used = [slot for slot in self._in(REDUCED, own) if slot.fate == NO_TOTAL]
            for slot in self._stepped.changed(used):
                slot.state = LOCAL
        self._fill_table(own, stepping, all_totals=False)
        return checksum(self._array.view(np.uint8).reshape(-1).data)

    def _fill_table(self, own: list[Slot], stepping: bool, all_totals: bool) -> None:
        columns = max(len(self.slots), len(self._buckets), 1)
        self._array = np.zeros((len(Table._fields), columns), np.int64)
        table, column = Table(*self._array), self.columns.__getitem__

        def put(row: Any, slots: Iterable[Slot], values: Any = 1) -> None:
            row[[*map(column, slots)]] = values

        numbers = self._examine_totals(own, all_totals)
        self._offered = offered = gradients_of(
            slot for slot in own if slot.state is not REDUCED and (stepping or slot.arrival)
        )
        put(
            table.form,
            offered,
            [g.sparse_dim() if g.is_sparse else DENSE for g in offered.values()],
        )
        is_routine = self._steps & (self._steps + 1) == 0  # steps 1, 2, 4, 8 and so on
        put(table.form, self._sender.incompressible(offered, is_routine), UNCOMPRESSED)
        put(table.has_arrived, (slot for slot in offered if slot.arrival))
        put(table.was_edited_early, (slot for slot in self._edited_early if slot in offered))
        put(table.is_kept, (slot for slot in own if slot.fate == KEPT))
        put(table.is_discarded, (slot for slot in own if slot.fate == DISCARDED))
        for number, bucket in enumerate(self._buckets):
            if bucket.pending is not None:
                table.has_left[number] = True
                stale = (s for s in bucket.slots if s.state is not IN_FLIGHT or s.owner is not self)
                put(table.is_stale, (slot for slot in stale if slot in self.columns))
        if all_totals:
            totals = gradients_of(numbers)
            forms = [g.sparse_dim() if g.is_sparse else UNCOMPRESSED for g in totals.values()]
            put(table.form_of_total, totals, forms)
            put(table.is_unseen, totals, self._has_waited_in_step)
        numbers = {**{s: n for s, n in self._sums.items() if s.owner is self}, **numbers}
        values = np.fromiter(numbers.values(), np.int64)
        put(table.most, numbers, values)
        put(table.complement_of_least, numbers, LARGEST - values)

    def _exchange(self, most: Vote, differs: Vote, stepping: bool) -> None:
        size = len(self.process_set.ranks)
        self._divisor = {Average: self.present / size, Sum: self.present}[self.op]
        own = self._own_slots()
        if differs.gradients:
            self._fill_table(own, stepping, all_totals=True)
            self._largest("parameters", self._array)
        table, gradients = Table(*self._array), self._offered
        self._offered, self._sums, self._edited_early = {}, {}, []
        self._has_waited_in_step = stepping and bool(most.is_in_backward)
        for at in np.flatnonzero(table.is_discarded[: len(self.slots)]):
            self.slots[at].fate = NO_TOTAL  # the others have been told
        if differs.gradients or table.was_edited_early.any():
            self._settle_differences(table)
        if table.form.any() or table.has_left.any():
            if self.op == Sum and not most.is_in_backward:
                self._refuse_second_sum(gradients)
            self._reduce(table, gradients)
            self._drift = self._drift or DriftCheck(self.labels)
        if most.is_in_backward:
            self._totals = WriteWatch(gradients_of(self._in(REDUCED, own)))
        else:
            self._totals.end()
        if self._drift is not None:
            self._drift.report(self.process_set)

    def _settle_differences(self, table: Table) -> None:
        """Totals that the ranks have changed differently are reduced again, if that is right."""
        names = [self.labels[slot] for slot in self.slots]
        edited: Any = ranks_differ(table.most, table.complement_of_least)  # type: ignore[arg-type]
        if problem := table.problem(edited, names):
            raise problem
        for at in np.flatnonzero(edited):
            is_alone = not table.form[at] and table.form_of_total[at] == UNCOMPRESSED
            if self.op == Sum and not (is_alone and self._differs_by_rounding(self.slots[at])):
                raise MismatchError(SUM_EDITED_UNEVENLY.format(names[at]))
            table.form[at] = table.form[at] or table.form_of_total[at]

    def _differs_by_rounding(self, slot: Slot) -> bool:
        """A norm, and so clipping, can depend on a rank's CPU and its number of threads."""
        values = self._term_of(slot, DENSE, shares=False).detach()
        values = torch.view_as_real(values) if values.is_complex() else values
        extremes = torch.stack([values, -values])
        how = f"{self.name} extremes", Max, 1.0, 1.0, self.process_set, BLOCKING
        operations.allreduce_in_place(extremes, *how)
        return bool(extremes.sum(0).max() <= torch.finfo(values.dtype).eps ** 0.5 * extremes.max())

    def _refuse_second_sum(self, gradients: Gradients) -> None:
        votes = by_hand.vote([each for slot, each in gradients.items() if not slot.arrival])
        votes = self._largest("sums", np.array(votes, np.int64)).tolist()
        if self.present > 1 and by_hand.were_summed(votes):
            raise second_sum_error()

    def _parameter_of(self, slot: Slot) -> Tensor:
        if (parameter := slot.parameter()) is None:
            raise ValueError(
                f"other ranks still train a parameter of {self.name} that is gone here"
            )
        return parameter

    def _term_of(self, slot: Slot, form: int, shares: bool = True) -> Tensor:
        """Gives `.grad` that form, from whatever this rank has, which may be nothing."""
        if shares and slot.state is REDUCED:
            self._share_total(slot)
        parameter = self._parameter_of(slot)
        term = parameter.grad
        if form >= DENSE or self._sparse_as_dense:
            term = torch.zeros_like(parameter) if term is None else term.to_dense()
        elif term is None:
            indices = torch.empty((form, 0), dtype=torch.int64, device=parameter.device)
            values = parameter.new_empty((0, *parameter.shape[form:]))
            term = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
        parameter.grad = term
        return term

    def _reduce(self, table: Table, offered: Gradients) -> None:
        forms = {slot: form for slot, form in zip(self.slots, table.form.tolist()) if form}
        sparse = [slot for slot, form in forms.items() if form < DENSE]
        dense = {
            slot: own
            if (own := offered.get(slot)) is not None and not own.is_sparse
            else self._term_of(slot, form)
            for slot, form in forms.items()
            if form >= DENSE or self._sparse_as_dense
        }
        make_writable(dense)
        # Each rank sends the buckets that any has. What is not current in them goes with the rest.
        current = (table.form == DENSE) & (table.is_stale == 0)
        is_current = dict(zip(self.slots, current.tolist())) if table.has_left.any() else {}
        rest, sent = dict(dense), []
        for bucket in itertools.compress(self._buckets, table.has_left):
            is_trusted = self.present == len(self.process_set.ranks)
            terms = {s: rest.pop(s) for s in bucket.slots if is_trusted and is_current.get(s)}
            if bucket.pending is None:
                unused = (
                    torch.zeros_like(self._parameter_of(s)) for s in bucket.slots if s not in terms
                )
                self._send_bucket(
                    bucket, [terms[s] if s in terms else next(unused) for s in bucket.slots]
                )
            sent.append((bucket.pending, bucket.slots, terms))
            bucket.pending = bucket.watch = None
        if rest:
            compresses = [forms[slot] != UNCOMPRESSED for slot in rest]
            pending = self._sender.send(f"{self.name} last bucket", [*rest.values()], compresses)
            sent.append((pending, list(rest), rest))
        arrivals = [slot.arrival for slot in self.slots]
        self._receive(sent)
        for slot in sparse:
            self._reduce_sparse(slot, forms[slot], dense.get(slot))
        for slot in forms:
            slot.state, slot.fate, slot.is_new = REDUCED, KEPT, False
        for slot in self._own_slots():
            slot.arrival = 0
        arrived = [
            *itertools.compress(self.slots, (table.has_arrived & (table.form >= DENSE)).tolist())
        ]
        if arrived and self.present == len(self.process_set.ranks):
            # For other gradients too, once they have come twice in a row.
            if arrived != self._planned and (not self._planned or arrived == self._latest):
                self._plan(arrived, arrivals, dense)
            self._latest = arrived

    def _receive(self, sent: list[Any]) -> None:
        """Frees each bucket's copy as soon as it can."""
        try:
            while sent:
                pending, slots, terms = sent.pop(0)
                with naming_tensors(slots, lambda slot: f"'{self.labels.get(slot)}'"):
                    totals = pending.wait()
                pairs = [
                    (own, total)
                    for slot, total in zip(slots, totals)
                    if (own := terms.get(slot, total)) is not total
                ]
                if pairs:
                    with torch.no_grad():
                        torch._foreach_copy_(*map(list, zip(*pairs)))
        finally:
            for pending, *_ in sent:  # none may go on writing, or keep its name
                with contextlib.suppress(CollectiveError):
                    pending.wait()

    def _reduce_sparse(self, slot: Slot, form: int, dense_total: Tensor | None) -> None:
        total = dense_total
        if total is None:
            name = f"{self.name}.{self.labels[slot]}"
            how = self._term_of(slot, form), name, self.op, self.process_set
            if self.present == len(self.process_set.ranks):
                total = start_sparse_allreduce(*how, PROMPT).wait()
            else:
                total = sparse_allreduce_under_join(*how)
        self._parameter_of(slot).grad = (
            total.coalesce() if total.is_sparse else total.to_sparse(form)
        )

    def _plan(self, slots: list[Slot], arrivals: list[int], gradients: Gradients) -> None:
        places = np.array([arrivals[self.columns[slot]] for slot in slots]).argsort().argsort()
        wanted_bytes = settings.FUSION_BYTES.get() if self.process_set.rank() == 0 else 0
        wanted_bytes, *latest = self._largest("order", np.append(wanted_bytes, places)).tolist()
        order = sorted(range(len(slots)), key=latest.__getitem__)
        in_order = {slots[at]: gradients[slots[at]] for at in order}
        self._buckets, self._planned = plan_buckets(in_order, self.process_set, wanted_bytes), slots
