"""The collectives on dense tensors, eagerly or in a graph, with their gradients.

The gradients' scaling is Horovod's, on which scripts have been tuned. docs/api.md has the table.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from hpcdl.runtime import session
from hpcdl.runtime.compression import NoneCompressor
from hpcdl.runtime.ops.collectives import Collectives
from hpcdl.runtime.ops.operations import BLOCKING, Average, Sum
from hpcdl.tensorflow_ops.graphs import Label, any_rows, run, with_gradient, world_scalar
from hpcdl.tensorflow_ops.tensors import host_view, operations

_eager = Collectives(operations)
Observer = Callable[[Sequence[Any], Sequence[Any]], None]
"""Sees the inputs and the results each time that the operation runs."""


def allreduce(
    tensors: list[Any],
    label: Label,
    op: int,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: Any = NoneCompressor,
    observe: Observer = lambda *_: None,
) -> list[Any]:
    def body(inputs: list[Any], name: str | None) -> Sequence[Any]:
        results = _eager.grouped_allreduce(
            inputs, None, name, compression, op, prescale, postscale, label.process_set
        )
        observe(inputs, results)
        return results

    def backward(gradients: list[Any]) -> list[Any]:
        return allreduce(gradients, label.for_gradient(), op, prescale, postscale, compression)

    return with_gradient(tensors, run(label, body, tensors, tensors), backward) if tensors else []


def allgather(tensors: list[Any], label: Label, observe: Observer = lambda *_: None) -> list[Any]:
    def body(inputs: list[Any], name: str | None) -> Sequence[Any]:
        results = _eager.grouped_allgather(inputs, name, label.process_set)
        observe(inputs, results)
        return results

    def backward(gradients: list[Any]) -> list[Any]:
        own = tf.stack([tf.shape(each, tf.int64)[0] for each in tensors])
        (rows,) = allgather([own[None]], label.for_gradient())
        place = world_scalar(lambda: label.process_set.rank() or 0, tf.int32)
        starts = tf.reduce_sum(rows[:place], 0)
        whole = allreduce(gradients, label.for_gradient(), Average)
        return [each[starts[at] : starts[at] + own[at]] for at, each in enumerate(whole)]

    if not tensors:
        return []
    return with_gradient(tensors, run(label, body, tensors, any_rows(tensors)), backward)


def broadcast(tensor: Any, root_rank: int, label: Label) -> Any:
    def body(inputs: list[Any], name: str | None) -> Sequence[Any]:
        return [_eager.broadcast(inputs[0], root_rank, name, label.process_set)]

    def backward(gradients: list[Any]) -> list[Any]:
        (mean,) = allreduce(gradients, label.for_gradient(), Average)
        # Or the other ranks' graphs would be pruned of the allreduce.
        is_root = world_scalar(lambda: int(session.current_place().rank == root_rank), tf.bool)
        with tf.control_dependencies([mean]):
            return [tf.where(is_root, mean, tf.zeros_like(mean))]

    return with_gradient([tensor], run(label, body, [tensor], [tensor]), backward)[0]


def alltoall(tensor: Any, splits: Any, label: Label) -> tuple[Any, Any]:
    """Returns the output and the received splits."""

    def body(inputs: list[Any], name: str | None) -> Sequence[Any]:
        counts = host_view(inputs[1]) if inputs[1:] else None
        return tuple(operations.alltoall(inputs[0], counts, name, label.process_set, BLOCKING))

    def backward(gradients: list[Any]) -> list[Any]:
        sent, _ = alltoall(gradients[0], received, label.for_gradient())
        return [tf.concat([sent, tf.zeros_like(tensor[tf.shape(sent)[0] :])], 0)]

    inputs = [tensor] if splits is None else [tensor, tf.convert_to_tensor(splits)]
    specs = [*any_rows([tensor]), tf.TensorSpec([None], tf.int32)]
    output, received = run(label, body, inputs, specs)
    return with_gradient([tensor], [output], backward)[0], received


def reducescatter(
    tensors: list[Any], label: Label, op: int, prescale: float, postscale: float, compression: Any
) -> list[Any]:
    def body(inputs: list[Any], name: str | None) -> Sequence[Any]:
        return _eager.grouped_reducescatter(
            inputs, name, compression, op, label.process_set, prescale, postscale
        )

    def backward(gradients: list[Any]) -> list[Any]:
        if op not in (Average, Sum):
            raise NotImplementedError("reducescatter has a gradient for Sum and Average only")
        terms = world_scalar(lambda: len(label.process_set.ranks) if op == Sum else 1, tf.float64)
        exact = terms * tf.constant(prescale * postscale, tf.float64)
        scaled = [gradient * tf.cast(exact, gradient.dtype) for gradient in gradients]
        return allgather(scaled, label.for_gradient())

    if not tensors:
        return []
    return with_gradient(tensors, run(label, body, tensors, any_rows(tensors)), backward)
