"""Decisions that all ranks have to take in the same call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpcdl.runtime import arrays, state
from hpcdl.runtime.operations import Sum


def on_any_rank(flags: Sequence[bool], name: str) -> list[bool]:
    if state.place is None or state.place.size == 1:
        return list(flags)
    # A sum, because a rank that has joined contributes zeros.
    counts = arrays.allreduce_(np.array(flags, np.int32), name=f"hpcdl.elastic.{name}", op=Sum)
    return list(map(bool, counts))
