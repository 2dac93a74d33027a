"""What a rank has to say about each parameter. A vote carries only the checksum of this table.

If the ranks' checksums differ, the tables themselves are reduced with Max.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcdl.common.errors import MismatchError

Row = NDArray[np.int64]

# The form of a gradient is 0 if there is none, a sparse one's number of sparse dimensions, or:
DENSE, UNCOMPRESSED = 254, 255


class Table(NamedTuple):
    """The rows of one array, which has a column for each parameter."""

    form: Row
    """Of a gradient that has to be reduced."""
    has_arrived: Row
    """It comes from a backward pass, and was not merely set by hand."""
    is_stale: Row
    """It has changed since its bucket left."""
    has_left: Row
    """For each bucket, and not each parameter."""
    was_edited_early: Row
    """The program changed it after `backward()`, although it was not final."""
    is_kept: Row
    is_discarded: Row
    most: Row
    complement_of_least: Row
    """The bounds of the total's checksum."""
    form_of_total: Row
    is_unseen: Row
    """The total arrived while the rank waited in `step()`, where its program cannot change it."""

    def problem(self, differs: NDArray[np.bool_], names: list[str]) -> Exception | None:
        """`differs` is for the totals' checksums."""
        for found, kind, message in (
            (self.was_edited_early, AssertionError, _EDITED_EARLY),
            (self.is_kept & self.is_discarded, MismatchError, _DISCARDED_UNEVENLY),
            (differs & self.is_unseen, MismatchError, _EDITED_UNSEEN),
        ):
            if found.any():
                return kind(message.format(names[found.argmax()]))
        return None


_EDITED_EARLY = (
    "the gradient of '{}' was changed while it was being reduced; "
    "call optimizer.synchronize() on all ranks first"
)
_DISCARDED_UNEVENLY = (
    "some ranks discarded the gradient of '{}' after it was reduced, and others kept it "
    "with those ranks' share inside. All ranks have to discard a backward pass together; for "
    "a gradient that only one rank wants, use torch.autograd.grad()"
)
_EDITED_UNSEEN = (
    "the gradient of '{}' was changed, as by clipping, while a rank that had run fewer "
    "backward passes was in step() already. Call optimizer.synchronize() on all ranks before "
    "the change"
)
SUM_EDITED_UNEVENLY = (
    "the summed gradient of '{}' was changed differently on different ranks, and with "
    "op=Sum there is no telling a rank's own term from a change to the sum. Add such a term "
    "to the loss, or call optimizer.zero_grad() before setting gradients by hand"
)
