"""Notices what a program does to gradients, also through `.data` or NumPy, which leave no version.

A storage that is marked as copy-on-write loses the mark when anything asks for a pointer to write
through. No second owner remains, so nothing is ever copied. Checksums are thus needed only where
the mark has gone, and the host need not wait for a GPU to learn that nothing was touched.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from hpcdl.torch.reduction.aliasing import aliased, storages_of
from hpcdl.torch.reduction.fingerprint import fingerprints, start_fingerprints
from hpcdl.torch.reduction.parameters import Gradients, Slot, gradients_of

_is_marked = getattr(torch._C, "_is_cow_tensor", lambda _: False)


class Watch:
    """Without `marks`, or where torch cannot set them, all gradients are suspects."""

    def __init__(self, gradients: Gradients, remembers: bool = False, marks: bool = True) -> None:
        self._versions = {s: g._version for s, g in gradients.items()} if remembers else {}
        self._read_checksums = start_fingerprints(gradients.values() if remembers else ())
        storages = storages_of(gradients) if marks else {}
        for slot in aliased(storages):
            if not slot.is_new:  # the program may have had a pointer for long, as NumPy does
                del storages[slot]
        self._identities = dict(zip(storages, map(id, map(gradients.get, storages))))
        self._marked = dict(zip(storages.values(), storages)).values()
        for tensor in map(gradients.__getitem__, self._marked):
            if not tensor.is_cpu:
                _unmark_in_record_stream()
            try:  # noqa: SIM105 - this is quicker
                tensor._lazy_clone()
            except (RuntimeError, AttributeError):  # memory that is not torch's, or an old torch
                pass

    def suspects(self, gradients: Gradients) -> Gradients:
        identity_of = self._identities.get
        return {
            slot: each
            for slot, each in gradients.items()
            if identity_of(slot) != id(each) or each.is_sparse or not _is_marked(each)
        }

    def changed(self, slots: Iterable[Slot]) -> dict[Slot, int]:
        """Of these that it remembers, with their checksums now. None counts as zeros."""
        found = {slot: 0 for slot in slots if slot in self._versions}
        gradients = gradients_of(found)
        found = {slot: 0 for slot in found if slot not in gradients}
        suspects = self.suspects(gradients)
        before = dict(zip(self._versions, self._read_checksums())) if suspects else {}
        for (slot, each), now in zip(suspects.items(), fingerprints(suspects.values())):
            # Clipping counts even where it changes nothing. But slices share one version.
            is_edited = each._version != self._versions[slot]
            if now != before[slot] or (is_edited and not aliased(storages_of({slot: each}))):
                found[slot] = now
        return found

    def end(self) -> None:
        for gradient in gradients_of(self._marked).values():
            _unmark(gradient)
        self._identities, self._marked = {}, {}.values()


def _unmark(tensor: Tensor) -> None:
    if type(tensor) is Tensor and not tensor.is_sparse and _is_marked(tensor):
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
