"""Finds gradients that a total cannot be written into, because their memory is not theirs alone."""

from __future__ import annotations

from collections import Counter
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from hpcdl.torch.reduction.parameters import Gradients
from hpcdl.torch.tensors import read_plain

K = TypeVar("K")
_storage_of: Any = getattr(torch._C, "_storage_address", None)
_count_users: Any = getattr(torch._C, "_storage_Use_Count", None)


def sole_storages(gradients: Gradients) -> list[int]:
    """Each one's storage, or 0 if a tensor other than these may have it too."""
    try:
        storages = list(map(_storage_of, gradients.values()))
        shared = {each for each, known in Counter(storages).items() if _count_users(each) > known}
    except (RuntimeError, TypeError):  # one is sparse, or torch is too old to tell
        return [0] * len(gradients)
    return [0 if each in shared else each for each in storages] if shared else storages


def make_writable(gradients: Gradients) -> list[int]:
    """Replaces dense gradients by copies where necessary, and returns their `sole_storages`.

    Autograd may hand on a view of any tensor. Slices of the program's own buffer may stay.
    """
    storages, unfit = sole_storages(gradients), overlapping(gradients)
    if 0 in storages:
        unfit.update(slot for slot, sole in zip(gradients, storages) if slot.is_new and not sole)
    for slot in unfit:
        slot.live_parameter().grad = gradients[slot] = gradients[slot].clone()
    return sole_storages(gradients) if unfit else storages


def overlapping(by_key: dict[K, Tensor]) -> set[K]:
    """Those that overlap themselves, or one that starts earlier."""
    tensors = by_key.values()
    if not tensors or ((plain := read_plain(tensors)) and not plain.overlap()):
        return set()
    spans = np.array([each.nbytes if each.is_contiguous() else _span(each) for each in tensors])
    starts = np.fromiter(map(Tensor.data_ptr, tensors), np.int64)
    order, found = starts.argsort(), spans < 0
    found[order[1:]] |= starts[order][1:] < np.maximum.accumulate((starts + spans)[order])[:-1]
    return set(compress(by_key, found & (spans != 0)))


def _span(tensor: Tensor) -> int:
    """In bytes, or -1 if it overlaps itself."""
    elements = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
    return elements * tensor.element_size() if elements >= tensor.numel() else -1
