"""Decisions that all ranks have to take in the same call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpcdl.runtime import session
from hpcdl.runtime.ops import arrays
from hpcdl.runtime.ops.handles import Pending
from hpcdl.runtime.ops.operations import BATCHED, Sum
from hpcdl.runtime.process_sets import global_process_set

_given_up: Pending | None = None


def on_any_rank(flags: Sequence[bool], name: str) -> list[bool]:
    if session.place is None or session.place.size == 1:
        return list(flags)
    # A sum, because a rank that has joined contributes zeros.
    counts = arrays.allreduce_(np.array(flags, np.int32), name=f"hpcdl.elastic.{name}", op=Sum)
    return list(map(bool, counts))


def wait_for_the_others() -> None:
    """A barrier, unless a rank with more batches is in a collective that this one will not call."""
    global _given_up
    if _given_up is not None:
        _given_up.handle.poll()  # frees the name
    _given_up = barrier_unless_deadlocked("end") or _given_up


def barrier_unless_deadlocked(name: str) -> Pending | None:
    """Returns the unfinished barrier if a rank is blocked in another collective."""
    queue, zero = global_process_set._queue, np.zeros(1, np.int32)
    pending: Pending = arrays.operations.allreduce(
        [zero], f"hpcdl.elastic.{name}", Sum, 1, 1, global_process_set, BATCHED, True, True
    )
    assert queue is not None
    if not session.current().engine.wait_or_give_way(queue, pending.handle):
        return pending
    pending.wait()
    return None
