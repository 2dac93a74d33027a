"""The checksums of tensors."""

from __future__ import annotations

import itertools
from collections import defaultdict

import torch
from torch import Tensor

from hpcdl import _core
from hpcdl.runtime import gpu, session
from hpcdl.runtime.training.checksums import LARGEST
from hpcdl.torch.gpu import cuda, is_native
from hpcdl.torch.tensors import operations


def fingerprint(tensor: Tensor) -> int:
    """From 1 to LARGEST for a tensor, or 0 if it is all zeros."""
    if tensor.layout is not torch.strided:
        entries = tensor.detach().coalesce()
        values = fingerprint(entries.values())
        return values and (values + fingerprint(entries.indices())) % LARGEST + 1
    tensor = operations.readable(tensor)
    if tensor.is_cpu:
        return _core.checksum(tensor.data_ptr(), tensor.nbytes)
    return _on_gpu([tensor])[0]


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
        session.current().engine.add_gpu_checksums(cuda.current_stream(index), word, pieces)
    return [number and number % LARGEST + 1 for number in sums.tolist()]
