"""Finds gradients that a total cannot be written into, because their memory is not theirs alone."""

from __future__ import annotations

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from hpcdl.torch.reduction.parameters import Gradients, Slot

_storage_of = getattr(torch._C, "_storage_address", None)
_count_users = getattr(torch._C, "_storage_Use_Count", None)


def storages_of(gradients: Gradients) -> dict[Slot, int]:
    """Their addresses, or 0 on an old torch. Nothing if one of them has none, being sparse."""
    if _storage_of is None or _count_users is None:
        return dict.fromkeys(gradients, 0)
    try:
        return dict(zip(gradients, map(_storage_of, gradients.values())))
    except RuntimeError:
        return {}


def aliased(storages: dict[Slot, int]) -> list[Slot]:
    """Those whose storage may also be another tensor's than these."""
    counts = Counter(storages.values()).items()
    shared = {each for each, known in counts if not each or _count_users(each) > known}  # type: ignore[misc]
    return [slot for slot, each in storages.items() if each in shared] if shared else []


def make_writable(gradients: Gradients) -> None:
    """Replaces dense gradients by copies, in the parameters and in `gradients`, where necessary.

    Autograd may hand on a view of any tensor. Slices of the program's own buffer may stay.
    """
    borrowed = {slot for slot in aliased(storages_of(gradients)) if slot.is_new}
    slots, tensors = list(gradients), gradients.values()
    starts = np.fromiter(map(Tensor.data_ptr, tensors), np.int64)
    spans = np.fromiter((t.nbytes if t.is_contiguous() else _span(t) for t in tensors), np.int64)
    order = starts.argsort()
    overlaps = starts[order][1:] < np.maximum.accumulate((starts + spans)[order])[:-1]
    for slot in borrowed.union(slots[at] for at in (*order[1:][overlaps], *np.where(spans < 0)[0])):
        slot.live_parameter().grad = gradients[slot] = gradients[slot].clone()


def _span(tensor: Tensor) -> int:
    """In bytes, or -1 if it overlaps itself."""
    elements = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    return elements * tensor.element_size() if elements >= tensor.numel() else -1
