"""Notices what a program does to gradients, also through `.data` or NumPy, which leave no version.

A storage that is marked as copy-on-write loses the mark when anything asks for a pointer to write
through. No second owner remains, so nothing is ever copied. Checksums are thus needed only where
the mark has gone, and the host need not wait for a GPU to learn that nothing was touched.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable
from itertools import compress

import torch
from torch import Tensor

from hpcdl.torch.reduction.aliasing import sole_storages
from hpcdl.torch.reduction.fingerprint import fingerprints, start_fingerprints
from hpcdl.torch.reduction.parameters import Gradients, Slot, gradients_of

_is_marked = getattr(torch._C, "_is_cow_tensor", lambda _: False)


class Watch:
    def __init__(self, remembered: Gradients | None = None) -> None:
        """All gradients are suspects until they are marked."""
        gradients = remembered or {}
        self._versions = {slot: each._version for slot, each in gradients.items()}
        self._read_checksums = start_fingerprints(gradients.values())
        self._identities: dict[Slot, int] = {}
        self._marked_on_gpu: list[Slot] = []

    def mark(self, gradients: Gradients, storages: list[int] | None = None) -> Watch:
        """Not where the program may have had a pointer for long, as NumPy does."""
        if storages is None:  # a new one's other user may be autograd, and only for now
            pairs = zip(gradients, sole_storages(gradients))
            storages = [storage or slot.is_new * id(slot) for slot, storage in pairs]
        self._identities.update(compress(zip(gradients, map(id, gradients.values())), storages))
        for slot in dict(compress(zip(storages, gradients), storages)).values():
            if not (tensor := gradients[slot]).is_cpu:
                _unmark_in_record_stream()
                self._marked_on_gpu.append(slot)
            try:  # noqa: SIM105 - this is quicker
                tensor._lazy_clone()
            except (RuntimeError, AttributeError):  # memory that is not torch's, or an old torch
                pass
        return self

    def suspects(self, gradients: Gradients) -> Gradients:
        tensors = gradients.values()
        same = list(map(operator.eq, map(self._identities.get, gradients), map(id, tensors)))
        with contextlib.suppress(RuntimeError):  # one has no storage
            if all(same) and all(map(_is_marked, tensors)):
                return {}
        pairs = zip(gradients.items(), same)
        return {slot: each for (slot, each), known in pairs if not (known and _has_mark(each))}

    def changed(self, slots: Iterable[Slot]) -> dict[Slot, int]:
        """Of these that it remembers, with their checksums now. None counts as zeros."""
        slots = [slot for slot in slots if slot in self._versions]
        gradients = gradients_of(slots)
        found = {slot: 0 for slot in slots if slot not in gradients}
        suspects = self.suspects(gradients)
        before = dict(zip(self._versions, self._read_checksums())) if suspects else {}
        for (slot, each), now in zip(suspects.items(), fingerprints(suspects.values())):
            # Clipping counts even where it changes nothing. But slices share one version.
            is_edited = each._version != self._versions[slot]
            if now != before[slot] or (is_edited and any(sole_storages({slot: each}))):
                found[slot] = now
        return found

    def end(self) -> None:
        for gradient in gradients_of(self._marked_on_gpu).values():
            _unmark(gradient)
        self._identities, self._marked_on_gpu = {}, []


def _has_mark(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_sparse and _is_marked(tensor)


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
