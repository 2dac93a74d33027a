"""What a rank has to say about its gradients. A vote carries only the hash of this table."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from hpcdl.common.errors import MismatchError
from hpcdl.runtime.training.checksums import ranks_differ
from hpcdl.torch.reduction.parameters import Slot

Row = dict[Any, int]
"""By slot or bucket. What is not listed is 0."""

# The form of a gradient is a sparse one's number of sparse dimensions, or one of these.
DENSE, UNCOMPRESSED = 254, 255

_column_of = operator.attrgetter("column")


class Table(NamedTuple):
    forms: Row
    """Of the gradients that have to be reduced."""
    arrived: Row
    """Those from a backward pass, and not merely set by hand."""
    sent: Row
    """The buckets that have left."""
    stale: Row
    """What has changed since its bucket left."""
    edited_early: Row
    """What the program has changed after `backward()`, although it was not final."""
    kept: Row
    discarded: Row
    most: Row
    """With the next, the bounds of the totals' checksums."""
    complement_of_least: Row
    forms_of_totals: Row
    unseen: Row
    """The totals that came while the rank waited in `step()`, where its program cannot act."""

    def digest(self) -> int:
        """Python hashes integers alike in every process."""
        return hash(tuple((*map(_column_of, row), *row.values()) for row in self)) % 2**32

    def of_all_ranks(self, columns: Sequence[Any], largest: Callable[[Any], Any]) -> Table:
        numbers = np.zeros((len(self), len(columns)), np.int64)
        for line, row in zip(numbers, self):
            line[[*map(_column_of, row)]] = [*row.values()]
        lines = largest(numbers).tolist()
        return Table(*({key: n for key, n in zip(columns, line) if n} for line in lines))

    def edited_unevenly(self) -> list[Slot]:
        least = self.complement_of_least
        return [slot for slot, most in self.most.items() if ranks_differ(most, least.get(slot, 0))]

    def raise_if_wrong(self, edited: list[Slot], labels: dict[Slot, str]) -> None:
        for slot in self.edited_early:
            raise AssertionError(
                f"the gradient of '{labels[slot]}' was changed while it was being reduced; "
                "call optimizer.synchronize() on all ranks first"
            )
        for slot in filter(self.kept.get, self.discarded):
            raise MismatchError(
                f"some ranks discarded the gradient of '{labels[slot]}' after it was reduced, and "
                "others kept it with those ranks' share inside. All ranks have to discard a "
                "backward pass together; for a gradient that only one rank wants, use "
                "torch.autograd.grad()"
            )
        for slot in filter(self.unseen.get, edited):
            raise MismatchError(
                f"the gradient of '{labels[slot]}' was changed, as by clipping, while a rank that "
                "had run fewer backward passes was in step() already. Call "
                "optimizer.synchronize() on all ranks before the change"
            )


def sum_edited_unevenly(label: str) -> MismatchError:
    return MismatchError(
        f"the summed gradient of '{label}' was changed differently on different ranks, and with "
        "op=Sum there is no telling a rank's own term from a change to the sum. Add such a term "
        "to the loss, or call optimizer.zero_grad() before setting gradients by hand"
    )
