"""The collectives on MXNet's arrays.

Each returns when its result is there, so `priority` has nothing to order.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from hpcdl.mxnet.errors import as_mxnet_errors
from hpcdl.mxnet.tensors import operations
from hpcdl.runtime.api import namespaces
from hpcdl.runtime.compression import NoneCompressor
from hpcdl.runtime.ops.collectives import Collectives, reduce_op
from hpcdl.runtime.ops.operations import Average
from hpcdl.runtime.process_sets import ProcessSet, global_process_set

_collectives = Collectives(operations)


def allreduce(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    """Returns postscale_factor * op(prescale_factor * tensor). `op` is Average unless given."""
    how = (prescale_factor, postscale_factor, process_set, reduce_op(average, op))
    return grouped_allreduce([tensor], None, name, priority, *how)[0]


def allreduce_(
    tensor: Any,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> Any:
    """`allreduce` in place."""
    how = (prescale_factor, postscale_factor, process_set, reduce_op(average, op))
    return grouped_allreduce_([tensor], None, name, priority, *how)[0]


@as_mxnet_errors()
def grouped_allreduce(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    """Reduces several arrays as one operation."""
    how = (op, prescale_factor, postscale_factor, process_set)
    return _collectives.grouped_allreduce(tensors, average, name, NoneCompressor, *how)


@as_mxnet_errors()
def grouped_allreduce_(
    tensors: Iterable[Any],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[Any]:
    """`grouped_allreduce` in place."""
    how = (op, prescale_factor, postscale_factor, process_set)
    return list(_collectives.grouped_allreduce_(tensors, average, name, *how))


def allgather(
    tensor: Any,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Concatenates all ranks' arrays along the first dimension, which may differ."""
    return grouped_allgather([tensor], name, priority, process_set)[0]


@as_mxnet_errors()
def grouped_allgather(
    tensors: Iterable[Any],
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> list[Any]:
    """Gathers several arrays as one operation."""
    return list(_collectives.grouped_allgather(tensors, name, process_set))


@as_mxnet_errors()
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the array of `root_rank`, which is a global rank even on a process set."""
    return _collectives.broadcast(tensor, root_rank, name, process_set)


@as_mxnet_errors()
def broadcast_(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """`broadcast` in place."""
    return _collectives.broadcast_(tensor, root_rank, name, process_set)


@as_mxnet_errors()
def alltoall(
    tensor: Any,
    splits: Any = None,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends the next splits[j] rows to member j, and concatenates what arrives.

    Without `splits` the rows are dealt evenly. With them, the received splits come back too.
    """
    counts = splits.asnumpy() if hasattr(splits, "asnumpy") else splits
    return _collectives.alltoall(tensor, counts, name, process_set)


def reducescatter(
    tensor: Any,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Any:
    """Reduces, and returns this rank's share of the rows. The first ranks get any spare."""
    how = (process_set, prescale_factor, postscale_factor)
    return grouped_reducescatter([tensor], op, name, priority, *how)[0]


@as_mxnet_errors()
def grouped_reducescatter(
    tensors: Iterable[Any],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Any]:
    """`reducescatter` of several arrays as one operation."""
    how = (op, process_set, prescale_factor, postscale_factor)
    return _collectives.grouped_reducescatter(tensors, name, NoneCompressor, *how)


namespaces.export_definitions(__name__)
