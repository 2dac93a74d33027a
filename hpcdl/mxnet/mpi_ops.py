"""The collectives on MXNet's arrays. The module has its name from Horovod.

Each returns when its result is there, so `priority` has nothing to order.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hpcdl.mxnet.errors import as_mxnet_errors
from hpcdl.mxnet.tensors import context_of, operations
from hpcdl.runtime.collectives import Collectives, reduce_op
from hpcdl.runtime.compression import NoneCompressor
from hpcdl.runtime.operations import Average
from hpcdl.runtime.process_sets import ProcessSet, global_process_set

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_",
    "alltoall",
    "broadcast",
    "broadcast_",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_reducescatter",
    "reducescatter",
]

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
    inputs, how = list(tensors), (op, prescale_factor, postscale_factor, process_set)
    results = _collectives.grouped_allreduce(inputs, average, name, NoneCompressor, *how)
    return _beside(inputs, results)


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
    inputs = list(tensors)
    return _beside(inputs, _collectives.grouped_allgather(inputs, name, process_set))


@as_mxnet_errors()
def broadcast(
    tensor: Any,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the array of `root_rank`, which is a global rank even on a process set."""
    return _beside([tensor], [_collectives.broadcast(tensor, root_rank, name, process_set)])[0]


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
    if splits is None:
        return _beside([tensor], [_collectives.alltoall(tensor, None, name, process_set)])[0]
    counts = splits.asnumpy() if hasattr(splits, "asnumpy") else splits
    output, received = _collectives.alltoall(tensor, counts, name, process_set)
    return _beside([tensor], [output])[0], received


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
    inputs, how = list(tensors), (op, process_set, prescale_factor, postscale_factor)
    return _beside(inputs, _collectives.grouped_reducescatter(inputs, name, NoneCompressor, *how))


def _beside(inputs: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """Results arrive in host memory. Each goes to its input's device."""
    contexts = map(context_of, inputs)
    return [
        result if context == context_of(result) else result.copyto(context)
        for result, context in zip(results, contexts)
    ]
