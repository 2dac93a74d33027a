"""Which rank owns which elements of which parameter. All ranks compute the same plan."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# A parameter stays whole if that misses a rank's share by no more than this.
_TOLERANCE = 0.01
# In elements. A GPU's kernels are slower on a large piece that is not aligned.
_ALIGNMENT, _SMALLEST_ALIGNED = 64, 1 << 16


class Piece(NamedTuple):
    """A run of a parameter's elements, in the order of `flatten()`."""

    rank: int
    start: int
    stop: int


class Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element_bytes: int

    @staticmethod
    def of(parameter: Tensor) -> Form:
        strides = torch.empty_like(parameter, device="meta").stride()  # as its state has them
        return Form(tuple(parameter.shape), strides, parameter.element_size())

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.element_bytes


Plan = dict[str, list[Piece]]
"""By a parameter's label, its pieces in order."""


def extended(plan: Plan, forms: dict[str, Form], ranks: Sequence[int], splits: bool) -> Plan:
    """Adds those of `forms` that `plan` lacks. What it has stays, so that no state has to move."""
    loads = dict.fromkeys(ranks, 0)
    for label, pieces in plan.items():
        for rank, start, stop in pieces:
            loads[rank] += (stop - start) * forms[label].element_bytes
    new = {label: forms[label] for label in sorted(forms.keys() - plan.keys())}
    return plan | (_in_pieces if splits else _whole)(new, loads)


def pieces_of(rank: int, plan: Plan) -> dict[str, Piece]:
    return {label: each for label, pieces in plan.items() for each in pieces if each.rank == rank}


def _whole(forms: dict[str, Form], loads: dict[int, int]) -> Plan:
    """The largest first, each to the rank that has least."""
    plan, heap = {}, sorted((load, rank) for rank, load in loads.items())
    for label, form in sorted(forms.items(), key=lambda pair: -pair[1].bytes):
        load, rank = heap[0]
        heapq.heapreplace(heap, (load + form.bytes, rank))
        plan[label] = [Piece(rank, 0, form.elements)]
    return plan


def _in_pieces(forms: dict[str, Form], loads: dict[int, int]) -> Plan:
    """Fills one rank after another, so at most one parameter is cut between two."""
    plan: Plan = {}
    unfilled = sorted(loads, key=loads.__getitem__, reverse=True)  # the last is being filled
    bytes_of_unfilled = sum(loads.values()) + sum(form.bytes for form in forms.values())
    for label, form in forms.items():
        start, pieces = 0, plan.setdefault(label, [])
        while start < form.elements or not pieces:
            rank, share = unfilled[-1], bytes_of_unfilled / len(unfilled)
            room, spare = ((each / form.element_bytes) for each in (share - loads[rank], share))
            count = form.elements - start
            fits = count <= math.ceil(room + _TOLERANCE * spare) or len(unfilled) == 1
            if not fits:
                count = math.ceil(room) if room > _TOLERANCE * spare else 0
                count -= count % _ALIGNMENT if count >= _SMALLEST_ALIGNED else 0
            if count or fits:
                pieces.append(Piece(rank, start, start + count))
                start, loads[rank] = start + count, loads[rank] + count * form.element_bytes
            if not fits:
                bytes_of_unfilled -= loads[unfilled.pop()]
    return plan
