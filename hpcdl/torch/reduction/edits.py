"""Notices what a program does to gradients, also through `.data` or NumPy, which leave no version.

A storage that is marked as copy-on-write loses the mark when anything asks for a pointer to write
through. No second owner remains, so nothing is ever copied. Checksums are thus needed only where
the mark has gone, and the host need not wait for a GPU to learn that nothing was touched.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from hpcdl.torch.reduction.aliasing import aliased
from hpcdl.torch.reduction.fingerprint import fingerprints, start_fingerprints
from hpcdl.torch.reduction.parameters import Gradients, Slot, gradients_of

_is_marked = getattr(torch._C, "_is_cow_tensor", None)
_CHEAPER_TO_CHECKSUM_BYTES = 16 << 10


class WriteWatch:
    """Rules out writes to these gradients, where it can."""

    def __init__(self, gradients: Gradients) -> None:
        large = {
            slot: each
            for slot, each in gradients.items()
            if _can_be_marked(each) and (each.is_cuda or each.nbytes > _CHEAPER_TO_CHECKSUM_BYTES)
        }
        for slot in aliased(large):
            if not slot.is_new:  # the program may have had a pointer for long, as NumPy does
                del large[slot]
        self._marked = {slot: _place(each) for slot, each in large.items() if _mark(each)}

    def suspects(self, gradients: Gradients) -> Gradients:
        marked = self._marked
        return {
            slot: each
            for slot, each in gradients.items()
            if slot not in marked or not _has_mark(each) or _place(each) != marked[slot]
        }

    def end(self) -> None:
        for gradient in gradients_of(self._marked).values():
            _unmark(gradient)
        self._marked = {}


class ChangeWatch(WriteWatch):
    """Also knows what they held."""

    def __init__(self, gradients: Gradients, marks: bool = True) -> None:
        self.versions = {slot: each._version for slot, each in gradients.items()}
        self._read_before = start_fingerprints(gradients.values())
        super().__init__(gradients if marks else {})

    def changed(self, slots: list[Slot]) -> dict[Slot, int]:
        """Of these, with their checksums now. None counts as zeros."""
        slots = [slot for slot in slots if slot in self.versions]
        gradients = gradients_of(slots)
        found = {slot: 0 for slot in slots if slot not in gradients}
        suspects = self.suspects(gradients)
        before = dict(zip(self.versions, self._read_before())) if suspects else {}
        for (slot, each), now in zip(suspects.items(), fingerprints(suspects.values())):
            # Clipping counts even where it changes nothing. But slices share one version.
            is_edited = each._version != self.versions[slot] and not each.is_sparse
            if now != before[slot] or (is_edited and not aliased({slot: each})):
                found[slot] = now
        return found


def _can_be_marked(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided and _is_marked is not None


def _has_mark(tensor: Tensor) -> bool:
    return _can_be_marked(tensor) and _is_marked(tensor)  # type: ignore[misc]


def _place(tensor: Tensor) -> tuple[int, int]:
    return torch._C._storage_address(tensor), tensor._version  # type: ignore[attr-defined]


def _mark(tensor: Tensor) -> bool:
    if tensor.is_cuda:
        _unmark_in_record_stream()
    try:
        tensor._lazy_clone()
    except RuntimeError:  # memory that torch has not allocated
        return False
    return True


def _unmark(tensor: Tensor) -> None:
    if _has_mark(tensor):
        tensor.data_ptr()


@functools.cache
def _unmark_in_record_stream() -> None:
    """torch's allocator does not know marked memory for its own, and would ignore the call."""
    original = Tensor.record_stream

    @functools.wraps(original)
    def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
        _unmark(tensor)
        original(tensor, stream)

    Tensor.record_stream = record_stream  # type: ignore[method-assign, assignment]
