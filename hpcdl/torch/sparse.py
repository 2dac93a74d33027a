"""Reduces sparse tensors by gathering their entries."""

from __future__ import annotations

import torch
from torch import Tensor

from hpcdl.runtime.ops.handles import Pending
from hpcdl.runtime.ops.operations import BLOCKING, Average, Callback, Sum
from hpcdl.runtime.process_sets import ProcessSet
from hpcdl.torch.tensors import operations


def start_sparse_allreduce(
    tensor: Tensor,
    name: str | None,
    op: int,
    process_set: ProcessSet,
    urgency: int,
    on_done: Callback | None = None,
) -> Pending:
    entries, shape = _entries(tensor, op), tensor.shape
    # Empty, and there only so that ranks whose tensors differ in size get a mismatch.
    extent = torch.empty((0, *shape), dtype=torch.uint8, device=tensor.device)
    gathering = operations.allgather(
        [entries.indices().T, entries.values(), extent],
        name,
        process_set,
        urgency,
        single=False,
        on_done=on_done,
    )

    def assemble(_: object) -> Tensor:
        indices, values, _ = gathering.wait()
        return _assembled(indices, values, shape, op, process_set)

    return Pending(gathering.handle, assemble)


def sparse_allreduce_under_join(
    tensor: Tensor, name: str, op: int, process_set: ProcessSet
) -> Tensor:
    """A rank that has joined takes part in allreduces only. So each of the others writes its
    entries into its own rows of a table of zeros, and they sum that.
    """
    entries, place = _entries(tensor, op), process_set.rank()
    assert place is not None
    how = (name, Sum, 1, 1, process_set, BLOCKING, True, False)
    counts = torch.zeros(len(process_set.ranks), dtype=torch.int64, device="cpu")
    counts[place] = entries._nnz()
    operations.allreduce([counts], *how)

    start, tables = int(counts[:place].sum()), []
    for own in (entries.indices().T, entries.values()):
        tables.append(own.new_zeros((int(counts.sum()), *own.shape[1:])))
        tables[-1][start : start + len(own)] = own
    indices, values = operations.allreduce(tables, *how)
    return _assembled(indices, values, tensor.shape, op, process_set)


def _entries(tensor: Tensor, op: int) -> Tensor:
    if not getattr(tensor, "is_sparse", False):
        raise ValueError("a sparse allreduce takes a sparse COO tensor")
    if op not in (Average, Sum):
        raise ValueError("a sparse allreduce takes op=Average or op=Sum")
    # An embedding's gradient has a row for every lookup. Each index travels once.
    return tensor.detach().coalesce()


def _assembled(
    indices: Tensor, values: Tensor, shape: torch.Size, op: int, process_set: ProcessSet
) -> Tensor:
    def sparse(terms: Tensor) -> Tensor:
        return torch.sparse_coo_tensor(indices.T, terms, shape, check_invariants=False)

    size = len(process_set.ranks)
    if op != Average:
        return sparse(values)
    if values.is_floating_point() or values.is_complex():
        return sparse(values / size)
    # Quotients and remainders are added apart, so that nothing overflows or is rounded away.
    wide = values.long()
    quotients = sparse(wide.div(size, rounding_mode="floor")).coalesce()
    remainders = sparse(wide.remainder(size)).coalesce().values()
    floors = quotients.values() + remainders // size
    truncated = floors + ((floors < 0) & (remainders % size > 0))
    return torch.sparse_coo_tensor(
        quotients.indices(), truncated.to(values.dtype), shape, check_invariants=False
    )
