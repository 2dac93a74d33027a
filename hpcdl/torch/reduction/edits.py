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
from typing import Any

import torch
from torch import Tensor

from hpcdl.torch.reduction.aliasing import sole_storages
from hpcdl.torch.reduction.fingerprint import fingerprints, start_fingerprints
from hpcdl.torch.reduction.parameters import Gradients, Slot, gradients_of

_is_marked = getattr(torch._C, "_is_cow_tensor", lambda _: False)


class Marks:
    """All gradients are suspects until they are marked."""

    def __init__(self) -> None:
        self._identities: dict[Slot, int] = {}
        self._one_of_each_storage: list[Slot] = []

    def add(self, gradients: Gradients, storages: list[int] | None = None) -> None:
        """Not where the program may have had a pointer for long, as NumPy does."""
        if storages is None:  # a new one's other user may be autograd, and only for now
            pairs = zip(gradients.items(), sole_storages(gradients))
            storages = [sole or (id(each) if slot.is_new else 0) for (slot, each), sole in pairs]
        _guard_against_marks()
        self._identities.update(compress(zip(gradients, map(id, gradients.values())), storages))
        slots = dict(compress(zip(storages, gradients), storages)).values()
        self._one_of_each_storage += slots
        for slot in slots:
            try:  # noqa: SIM105 - this is quicker
                gradients[slot]._lazy_clone()
            except (RuntimeError, AttributeError):  # memory that is not torch's, or an old torch
                pass

    def suspects(self, gradients: Gradients) -> Gradients:
        tensors = gradients.values()
        same = list(map(operator.eq, map(self._identities.get, gradients), map(id, tensors)))
        with contextlib.suppress(RuntimeError):  # one has no storage
            if all(same) and all(map(_is_marked, tensors)):
                return {}
        pairs = zip(gradients.items(), same)
        return {slot: each for (slot, each), known in pairs if not (known and _has_mark(each))}

    def remove(self) -> None:
        for gradient in gradients_of(self._one_of_each_storage).values():
            if not gradient.is_sparse:
                gradient.data_ptr()
        self._identities, self._one_of_each_storage = {}, []


class Watch:
    """Remembers gradients as they are now."""

    def __init__(self, gradients: Gradients, marks_them: bool = True) -> None:
        self._versions = {slot: each._version for slot, each in gradients.items()}
        self._read_checksums = start_fingerprints(gradients.values())
        self._marks = Marks()
        if marks_them:
            self._marks.add(gradients)

    def changed(self, slots: Iterable[Slot]) -> dict[Slot, int]:
        """Of these that it remembers, with their checksums now. None counts as zeros."""
        slots = [slot for slot in slots if slot in self._versions]
        gradients = gradients_of(slots)
        found = {slot: 0 for slot in slots if slot not in gradients}
        suspects = self._marks.suspects(gradients)
        before = dict(zip(self._versions, self._read_checksums())) if suspects else {}
        for (slot, each), now in zip(suspects.items(), fingerprints(suspects.values())):
            # Clipping counts even where it changes nothing. But slices share one version.
            is_edited = each._version != self._versions[slot]
            if now != before[slot] or (is_edited and any(sole_storages({slot: each}))):
                found[slot] = now
        return found


def _has_mark(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_sparse and _is_marked(tensor)


@functools.cache
def _guard_against_marks() -> None:
    """torch would ignore `record_stream` on marked memory, and fail after resizing it."""
    record, resize = Tensor.record_stream, torch.UntypedStorage.resize_

    @functools.wraps(record)
    def record_stream(tensor: Tensor, stream: torch.Stream) -> None:
        if _has_mark(tensor):
            tensor.data_ptr()
        record(tensor, stream)

    @functools.wraps(resize)
    def resize_(storage: torch.UntypedStorage, size: int) -> Any:
        with contextlib.suppress(RuntimeError):  # a fake tensor's
            storage.data_ptr()
        return resize(storage, size)

    Tensor.record_stream = record_stream  # type: ignore[method-assign, assignment]
    torch.UntypedStorage.resize_ = resize_  # type: ignore[method-assign, assignment]
