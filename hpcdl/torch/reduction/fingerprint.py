"""The checksums of tensors: from 1 to LARGEST, or 0 for one that is all zeros."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Callable

import torch
from torch import Tensor

from hpcdl import _core
from hpcdl.runtime import gpu, session
from hpcdl.runtime.training.checksums import LARGEST
from hpcdl.torch.gpu import cuda, is_native
from hpcdl.torch.tensors import operations, read_plain

Reader = Callable[[], list[int]]


def fingerprint(tensor: Tensor) -> int:
    if tensor.layout is not torch.strided:
        entries = tensor.detach().coalesce()
        values = fingerprint(entries.values())
        return values and (values + fingerprint(entries.indices())) % LARGEST + 1
    tensor = operations.readable(tensor)
    if tensor.is_cpu:
        return _core.checksum(tensor.data_ptr(), tensor.nbytes)
    return _start_on_gpu([tensor])()[0]


def fingerprints(tensors: Iterable[Tensor]) -> list[int]:
    return start_fingerprints(tensors)()


def start_fingerprints(tensors: Iterable[Tensor]) -> Reader:
    """The host waits for a GPU only to read them, and only for the work that came before this."""
    tensors = list(tensors)
    if tensors and tensors[0].is_cpu and (plain := read_plain(tensors)):
        numbers = plain.checksums()
        return lambda: numbers
    together = [each.is_cuda and not each.is_sparse and is_native(each.device) for each in tensors]
    known = [0 if later else fingerprint(each) for each, later in zip(tensors, together)]
    if not any(together):
        return lambda: known
    read_gpu = _start_on_gpu([*map(operations.readable, itertools.compress(tensors, together))])

    def read() -> list[int]:
        on_gpu = iter(read_gpu())
        return [next(on_gpu) if later else number for number, later in zip(known, together)]

    return read


def _start_on_gpu(tensors: list[Tensor]) -> Reader:
    index = tensors[0].get_device()
    gpu.use(index)
    sums = tensors[0].new_zeros(len(tensors), dtype=torch.int64)
    by_word = defaultdict(list)
    for tensor, place in zip(tensors, itertools.count(sums.data_ptr(), sums.element_size())):
        word = min(tensor.element_size(), 4)
        by_word[word].append((tensor.data_ptr(), tensor.nbytes // word, place))
    for word, pieces in by_word.items():
        session.current().engine.add_gpu_checksums(cuda.current_stream(index), word, pieces)
    on_host = sums.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(index).record_event()

    def read() -> list[int]:
        if not copied.query():
            copied.synchronize()
        return [number and number % LARGEST + 1 for number in on_host.tolist()]

    return read
