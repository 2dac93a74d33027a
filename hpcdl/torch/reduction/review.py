"""Compares what the ranks' programs have done to their totals since these were reduced.

A step's first allreduce has one checksum of them all. If that differs, or the program is known to
have changed a total, one more small allreduce finds which. So clipping sends no gradient again.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hpcdl.runtime.training.checksums import bounds, combined, ranks_differ
from hpcdl.torch.reduction.fingerprint import fingerprints
from hpcdl.torch.reduction.parameters import Slot


class Finding(NamedTuple):
    """About one parameter: first on this rank, and after a reduction with Max on any."""

    kept: int = False
    dropped: int = False
    most: int = 0
    complement_of_least: int = 0
    sparse_dim: int = 0
    unseen: int = False
    """The total arrived while the rank waited in `step()`, where its program cannot change it."""

    def differs(self) -> bool:
        return ranks_differ(self.most, self.complement_of_least)


def checksum_of_totals(slots: list[Slot]) -> int | None:
    """Before a step. Edits through `.data` or NumPy leave no other trace."""
    totals = _totals(slots, stepping=True)
    return combined(fingerprints([*totals.values()])) if totals else None


def _totals(slots: list[Slot], stepping: bool) -> dict[Slot, Tensor]:
    """A step also uses a sum that is left over from the one before."""
    return {
        slot: gradient
        for slot in slots
        if (slot.keeps or stepping) and slot.total is not None
        if (gradient := slot.gradient()) is not None
    }


def examine(slots: list[Slot], stepping: bool, unseen: bool) -> dict[Slot, Finding]:
    """Afterwards the slots' discards and edits count as told."""
    totals = _totals(slots, stepping)
    findings = {
        slot: Finding(slot.keeps, slot.dropped, *bounds(slot.fingerprint)) for slot in slots
    }
    for (slot, gradient), number in zip(totals.items(), fingerprints([*totals.values()])):
        # All zeros: zeroed in place, or zero all along.
        dropped = slot.dropped if number else slot.was_edited(gradient)
        sparse_dim = gradient.sparse_dim() if gradient.is_sparse else 0
        kept = slot.keeps and number != 0
        findings[slot] = Finding(kept, dropped, *bounds(number), sparse_dim, unseen)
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


def edited_too_early(name: str) -> str:
    return (
        f"the gradient of '{name}' was changed, as by clipping, while a rank that had run fewer "
        "backward passes was in step() already. Call optimizer.synchronize() on all ranks before "
        "the change"
    )


def sum_edited_unevenly(name: str) -> str:
    return (
        f"the summed gradient of '{name}' was changed differently on different ranks, and with "
        "op=Sum there is no telling a rank's own term from a change to the sum. Add such a term "
        "to the loss, or call optimizer.zero_grad() before setting gradients by hand"
    )
