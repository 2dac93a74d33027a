"""Finds gradients that a total cannot be written into, because their memory is not theirs alone."""

from __future__ import annotations

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from hpcdl.torch.reduction.parameters import Gradients, Slot

_storage_of = getattr(torch._C, "_storage_address", None)
_count_users = getattr(torch._C, "_storage_Use_Count", None)


def aliased(gradients: Gradients) -> list[Slot]:
    """Those whose storage is also another tensor's than these. All on an old torch."""
    if _storage_of is None or _count_users is None:
        return list(gradients)
    storages = list(map(_storage_of, gradients.values()))
    shared = {each for each, known in Counter(storages).items() if _count_users(each) > known}
    return [slot for slot, each in zip(gradients, storages) if each in shared] if shared else []


def make_writable(gradients: Gradients) -> None:
    """Replaces dense gradients by copies, in the parameters and in `gradients`, where necessary.

    Autograd may hand on a view of any tensor. Slices of the program's own buffer may stay.
    """
    borrowed = {slot for slot in aliased(gradients) if slot.is_new}
    slots, tensors = list(gradients), gradients.values()
    starts = np.fromiter(map(Tensor.data_ptr, tensors), np.int64)
    spans = np.fromiter((t.nbytes if t.is_contiguous() else _span(t) for t in tensors), np.int64)
    order = starts.argsort()
    overlaps = starts[order][1:] < np.maximum.accumulate((starts + spans)[order])[:-1]
    for slot in borrowed.union(slots[at] for at in (*order[1:][overlaps], *np.where(spans < 0)[0])):
        parameter = slot.parameter()
        assert parameter is not None
        parameter.grad = gradients[slot] = gradients[slot].clone()


def _span(tensor: Tensor) -> int:
    """In bytes, or -1 if it overlaps itself."""
    elements = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    return elements * tensor.element_size() if elements >= tensor.numel() else -1
