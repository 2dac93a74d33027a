"""Compares what the ranks' programs have done to their totals since these were reduced.

It takes one small allreduce, so clipping, which does the same on all ranks, sends no gradient
again. Only CPU tensors are read: reading a device's would make the host wait for it.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hpcdl.torch.fingerprint import bounds, fingerprint, ranks_differ
from hpcdl.torch.parameters import Slot


class Finding(NamedTuple):
    """About one parameter: first on this rank, and after a reduction with Max on any."""

    kept: int = False
    dropped: int = False
    unread_edit: int = False
    most: int = 0
    complement_of_least: int = 0
    sparse_dim: int = 0

    def differs(self) -> bool:
        return ranks_differ(self.most, self.complement_of_least)


def readable_fingerprint(gradient: Tensor) -> int | None:
    return fingerprint(gradient) if gradient.is_cpu else None


def examine(slot: Slot) -> Finding:
    """Afterwards the slot's discard and edits count as told."""
    kept, dropped, gradient = slot.keeps, slot.dropped, slot.gradient()
    slot.dropped = False
    if gradient is None or slot.total is None or not kept:
        return Finding(kept, dropped, False, *bounds(slot.fingerprint))
    edited, number = slot.was_edited(gradient), readable_fingerprint(gradient)
    slot.mark_total(gradient)
    if number == 0:  # zeroed in place, or zero all along
        kept, dropped = False, edited
    elif number is None:
        kept = not edited
    sparse_dim = gradient.sparse_dim() if gradient.is_sparse else 0
    return Finding(kept, dropped, edited and number is None, *bounds(number), sparse_dim)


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
