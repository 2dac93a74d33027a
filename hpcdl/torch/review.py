"""Compares what the ranks' programs have done to their totals since these were reduced.

It takes one small allreduce, so clipping, which does the same on all ranks, sends no gradient
again.
"""

from __future__ import annotations

from typing import NamedTuple

from hpcdl.torch.fingerprint import bounds, fingerprints, ranks_differ
from hpcdl.torch.parameters import Slot


class Finding(NamedTuple):
    """About one parameter: first on this rank, and after a reduction with Max on any."""

    kept: int = False
    dropped: int = False
    most: int = 0
    complement_of_least: int = 0
    sparse_dim: int = 0

    def differs(self) -> bool:
        return ranks_differ(self.most, self.complement_of_least)


def examine(slots: list[Slot]) -> dict[Slot, Finding]:
    """Afterwards the slots' discards and edits count as told."""
    totals = {
        slot: gradient
        for slot in slots
        if slot.keeps and slot.total is not None and (gradient := slot.gradient()) is not None
    }
    findings = {
        slot: Finding(slot.keeps, slot.dropped, *bounds(slot.fingerprint)) for slot in slots
    }
    for (slot, gradient), number in zip(totals.items(), fingerprints([*totals.values()])):
        # All zeros: zeroed in place, or zero all along.
        dropped = slot.dropped if number else slot.was_edited(gradient)
        sparse_dim = gradient.sparse_dim() if gradient.is_sparse else 0
        findings[slot] = Finding(number != 0, dropped, *bounds(number), sparse_dim)
        slot.mark_total(gradient)
    for slot in slots:
        slot.dropped = False
    return findings


def discarded_unevenly(name: str) -> str:
    return (
        f"some ranks discarded the gradient of '{name}' after it was reduced, and others kept it "
        "with those ranks' share inside. All ranks have to discard a backward pass together; for "
        "a gradient that only one rank wants, use torch.autograd.grad()"
    )


def sum_edited_unevenly(name: str) -> str:
    return (
        f"the summed gradient of '{name}' was changed differently on different ranks, and with "
        "op=Sum there is no telling a rank's own term from a change to the sum. Add such a term "
        "to the loss, or call optimizer.zero_grad() before setting gradients by hand"
    )
