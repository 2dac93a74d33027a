"""Finds gradients that cannot be reduced in place, because their memory is not theirs alone."""

from __future__ import annotations

import torch
from torch import Tensor

_count_users = getattr(torch._C, "_storage_Use_Count", None)


def may_share_storage(tensor: Tensor) -> bool:
    """Always true on an old torch, which cannot tell."""
    storage = tensor.untyped_storage()  # itself a user
    return _count_users is None or _count_users(storage._cdata) > 2


def separate_gradients(parameters: list[Tensor]) -> None:
    """Replaces gradients that overlap each other or themselves. Slices of one buffer may stay."""
    dense = [(p, g) for p in parameters if (g := p.grad) is not None and not g.is_sparse]
    taken_until = 0
    for parameter, gradient in sorted(dense, key=lambda pair: pair[1].data_ptr()):
        start, elements = gradient.data_ptr(), gradient.numel()
        if not gradient.is_contiguous():
            elements = 1 + sum((n - 1) * step for n, step in zip(gradient.shape, gradient.stride()))
        if start < taken_until or elements < gradient.numel():
            parameter.grad = gradient.clone()
        else:
            taken_until = start + elements * gradient.element_size()
