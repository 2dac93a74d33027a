"""Reduces sparse tensors by gathering their entries."""

from __future__ import annotations

import torch
from torch import Tensor

from hpcdl.runtime.handles import Pending
from hpcdl.runtime.operations import Average, Callback, Sum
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
    if not getattr(tensor, "is_sparse", False):
        raise ValueError("a sparse allreduce takes a sparse COO tensor")
    if op not in (Average, Sum):
        raise ValueError("a sparse allreduce takes op=Average or op=Sum")
    # An embedding's gradient has a row for every lookup. Each index travels once.
    entries, shape = tensor.detach().coalesce(), tensor.shape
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
        if op == Average:
            rounding = None if values.is_floating_point() or values.is_complex() else "trunc"
            values = values.div(len(process_set.ranks), rounding_mode=rounding)
        return torch.sparse_coo_tensor(indices.T, values, shape, check_invariants=False)

    return Pending(gathering.handle, assemble)
