"""A number by which ranks can tell whether they hold the same bits, without sending them."""

from __future__ import annotations

import ctypes
import itertools
import zlib
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from hpcdl.runtime import gpu, state
from hpcdl.torch.gpu import cuda, is_native
from hpcdl.torch.tensors import operations

LARGEST = 2**32
# A CRC of everything would take longer than an allreduce, so rows of words are summed first.
_WEIGHTS = np.arange(1, 2 * 1023, 2, dtype=np.uint64) ** np.uint64(7)


def fingerprint(tensor: Tensor) -> int:
    """From 1 to LARGEST for a tensor, or 0 if it is all zeros."""
    if tensor.layout is not torch.strided:
        entries = tensor.detach().coalesce()
        values = fingerprint(entries.values())
        return values and (values + fingerprint(entries.indices())) % LARGEST + 1
    tensor = operations.readable(tensor)
    return _on_cpu(tensor) if tensor.is_cpu else _on_gpu([tensor])[0]


def fingerprints(tensors: list[Tensor]) -> list[int]:
    """As `fingerprint` for each, but the host waits for the GPU only once."""
    together = [each.is_cuda and not each.is_sparse and is_native(each.device) for each in tensors]
    numbers = iter(_on_gpu([*map(operations.readable, itertools.compress(tensors, together))]))
    return [next(numbers) if done else fingerprint(each) for each, done in zip(tensors, together)]


def _on_gpu(tensors: list[Tensor]) -> list[int]:
    if not tensors:
        return []
    index = tensors[0].get_device()
    gpu.use(index)
    sums = tensors[0].new_zeros(len(tensors), dtype=torch.int64)
    by_word = defaultdict(list)
    for tensor, place in zip(tensors, itertools.count(sums.data_ptr(), sums.element_size())):
        word = min(tensor.element_size(), 4)
        by_word[word].append((tensor.data_ptr(), tensor.nbytes // word, place))
    for word, pieces in by_word.items():
        state.current_job().engine.add_gpu_checksums(cuda.current_stream(index), word, pieces)
    return [number and number % LARGEST + 1 for number in sums.tolist()]


def _on_cpu(tensor: Tensor) -> int:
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
