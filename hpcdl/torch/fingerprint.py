"""A number by which ranks can tell whether they hold the same bits, without sending them."""

from __future__ import annotations

import ctypes
import zlib

import numpy as np
import torch
from torch import Tensor

from hpcdl.torch.tensors import operations

LARGEST = 2**32
# A CRC of everything would take longer than an allreduce, so rows of words are summed first.
_WEIGHTS = np.arange(1, 2 * 1023, 2, dtype=np.uint64) ** np.uint64(7)


def fingerprint(tensor: Tensor) -> int:
    """From 1 to LARGEST for a CPU tensor, or 0 if it is all zeros."""
    if tensor.layout is not torch.strided:
        entries = tensor.detach().coalesce()
        values = fingerprint(entries.values())
        return values and (values + fingerprint(entries.indices())) % LARGEST + 1
    tensor = operations.readable(tensor)
    size = tensor.numel() * tensor.element_size()
    rows, rest = divmod(size, _WEIGHTS.nbytes)
    summary = ctypes.string_at(tensor.data_ptr() + size - rest, rest)
    if rows:
        memory = (ctypes.c_char * (size - rest)).from_address(tensor.data_ptr())
        words = np.ndarray((rows, len(_WEIGHTS)), np.uint64, memoryview(memory))
        summary += np.einsum("ij,j", words, _WEIGHTS).tobytes()
    return 0 if summary == bytes(len(summary)) else zlib.crc32(summary) + 1


def bounds(number: int | None) -> tuple[int, int]:
    """To be reduced with Max. A rank that has joined gives zeros, and so abstains as None does."""
    return (0, 0) if number is None else (number, LARGEST - number)


def ranks_differ(most: int, complement_of_least: int) -> bool:
    return most + complement_of_least > LARGEST
