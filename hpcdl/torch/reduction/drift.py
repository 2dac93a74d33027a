"""Reports weights that differ between ranks. Each step's vote has the checksum of a part."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from hpcdl.common import settings
from hpcdl.common.errors import DriftError
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.runtime.training.checksums import LARGEST
from hpcdl.torch.consistency import check_consistency
from hpcdl.torch.reduction.fingerprint import Reader, start_fingerprints
from hpcdl.torch.reduction.parameters import Slot

_PARTS, _SMALLEST_PART = 64, 256
# A GPU's checksum is read this many steps later, by when the host need not wait for it.
_GPU_DELAY = 16


class DriftCheck:
    def __init__(self, labels: dict[Slot, str]) -> None:
        slots = sorted(labels, key=labels.__getitem__) if settings.DRIFT_CHECK.get() else []
        self._labels = {slot: labels[slot] for slot in slots}
        self._parts = self._each_part()
        self._started: deque[Reader] = deque()
        self.checksum: int | None = None
        """For the coming step's vote."""
        self._has_looked = False
        self._differs = False

    def look(self) -> None:
        """While the weights should be equal. Only the first call before a step's vote counts."""
        if self._has_looked:
            return
        self._has_looked, part = True, next(self._parts)
        self._started.append(start_fingerprints(part))
        is_due = len(self._started) > _GPU_DELAY or not any(each.is_cuda for each in part)
        self.checksum = hash(tuple(self._started.popleft()())) % LARGEST if is_due else None

    def note_vote(self, differs: bool) -> None:
        self._differs, self._has_looked, self.checksum = differs, False, None

    def report(self, process_set: ProcessSet) -> None:
        """While the weights should be equal. Those that are reported are not checked again."""
        if not self._differs:
            return
        self._differs, labels = False, self._labels
        try:
            check_consistency({labels[s]: s.parameter() for s in labels}, None, process_set)
        except DriftError as error:
            self._labels = {slot: name for slot, name in labels.items() if name not in error.ranks}
            if process_set.rank() == 0:  # not as a warning, which many scripts filter out
                print(f"hpcdl: the replicas have drifted apart; {error}", file=sys.stderr)
        self._parts, self._started = self._each_part(), deque()

    def _each_part(self) -> Iterator[list[Tensor]]:
        while True:
            sizes = {slot: _size_of(slot.parameter()) for slot in self._labels}
            room = length = max(sum(sizes.values()) // _PARTS + 1, _SMALLEST_PART)
            pieces: list[tuple[Slot, slice]] = []
            for slot, size in sizes.items():
                start = 0
                while start < size:
                    taken = min(room, size - start)
                    pieces.append((slot, slice(start, start + taken)))
                    start, room = start + taken, room - taken
                    if not room:
                        yield _values_of(pieces)
                        pieces, room = [], length
            yield _values_of(pieces)


def _size_of(weight: Tensor | None) -> int:
    is_dense = weight is not None and not is_lazy(weight) and weight.layout is torch.strided
    return weight.numel() if weight is not None and is_dense and not weight.is_meta else 0


def _values_of(pieces: list[tuple[Slot, slice]]) -> list[Tensor]:
    return [
        weight if span.stop - span.start == weight.numel() else weight.detach().flatten()[span]
        for slot, span in pieces
        if (weight := slot.parameter()) is not None
    ]
