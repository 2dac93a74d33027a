"""Runs a collective now, or puts it into the graph that is being built."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, TypeVar, cast

import tensorflow as tf

from hpcdl.runtime import driver_link
from hpcdl.runtime.process_sets import ProcessSet, global_process_set
from hpcdl.tensorflow_ops.errors import as_tensorflow_errors
from hpcdl.tensorflow_ops.ordering import in_turn
from hpcdl.tensorflow_ops.xla import refuse_xla

F = TypeVar("F", bound=Callable[..., Any])
Body = Callable[[list[Any], Any], Sequence[Any]]
"""Takes eager tensors and the operation's name, and returns eager tensors."""


def no_autograph(function: F) -> F:
    """hpcdl's own control flow never depends on a tensor, and converting it takes seconds."""
    return cast(F, tf.autograph.experimental.do_not_convert(function))


@dataclass(frozen=True)
class Label:
    """What tells one collective from another."""

    kind: str
    name: str | None = None
    process_set: ProcessSet = global_process_set
    ignore_name_scope: bool = False

    def for_gradient(self) -> Label:
        name = self.name and f"{self.name}.{self.kind}.grad"
        return Label(self.kind, name, self.process_set, self.ignore_name_scope)

    def unique_in_graph(self) -> str:
        number = getattr(self.process_set, "process_set_id", None)
        name = f"{self.name or self.kind}.set{number}"
        with tf.init_scope():  # the outermost graph, since each branch of a cond has its own
            graph = tf.compat.v1.get_default_graph()
            if not self.ignore_name_scope:
                return str(graph.unique_name(name))
            with graph.name_scope(None):
                return str(graph.unique_name(name.rpartition("/")[2]))


def run(label: Label, body: Body, inputs: Sequence[Any], specs: Sequence[Any]) -> list[Any]:
    """Each of `specs` has the dtype and the static shape of a result."""
    if tf.executing_eagerly():
        with as_tensorflow_errors():
            return list(body(list(inputs), label.name))
    refuse_xla()
    dtypes = [spec.dtype.base_dtype for spec in specs]
    if tf.compat.v1.executing_eagerly_outside_functions():
        place, name = _in_program_order, label.name
    else:
        place, name = _on_its_own_thread, label.unique_in_graph()
    with tf.name_scope(f"Horovod{label.kind.title()}"), tf.device("CPU:0"):
        outputs = place(body, name, inputs, dtypes)
        # Python ops have a gradient of their own, which would be wrong.
        results = [tf.stop_gradient(output) for output in outputs]
    for result, spec in zip(results, specs):
        result.set_shape(spec.shape)
    return results


def world_scalar(compute: Callable[[], float], dtype: Any) -> Any:
    """A number such as the size, which in an elastic job may change after a graph is traced."""

    def body(*_: Any) -> list[Any]:
        return [tf.cast(tf.constant(compute(), tf.float64), dtype)]

    if tf.executing_eagerly() or not driver_link.is_elastic():
        return body()[0]
    return run(Label("world"), body, [], [tf.TensorSpec([], dtype)])[0]


def finished(*dependencies: Any) -> Any:
    """What to return for a side effect: nothing eagerly, and in a graph something to run."""
    if tf.executing_eagerly():
        return None
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return tf.group(dependencies)
    with tf.control_dependencies(dependencies):  # a tf.function cannot return an op
        return tf.identity(True)


def any_rows(tensors: list[Any]) -> list[Any]:
    """Specs for results that differ from these tensors in their first dimension."""
    return [
        tf.TensorSpec([None, *each.shape[1:]] if each.shape.rank else None, each.dtype)
        for each in tensors
    ]


def with_gradient(
    inputs: Sequence[Any], outputs: Sequence[Any], rule: Callable[[list[Any]], Sequence[Any]]
) -> list[Any]:
    """`rule` maps dense gradients of the outputs to those of the inputs."""
    if not any(each.dtype.is_floating or each.dtype.is_complex for each in inputs):
        return list(outputs)

    @no_autograph
    def backward(*upstream: Any) -> list[Any]:
        gradients = [
            tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, output in zip(upstream, outputs)
        ]
        return list(rule(gradients))

    attach = tf.custom_gradient(no_autograph(lambda *_: (list(outputs), backward)))
    return list(attach(*inputs))


def _python_op(body: Body, name: str | None, inputs: Sequence[Any], dtypes: list[Any]) -> list[Any]:
    # Unlike numpy_function, py_function copies neither inputs nor outputs.
    call = no_autograph(lambda *tensors: list(body(list(tensors), name)))
    return list(tf.py_function(call, list(inputs), dtypes))


def _in_program_order(
    body: Body, name: str | None, inputs: Sequence[Any], dtypes: list[Any]
) -> list[Any]:
    return in_turn(lambda: _python_op(body, name, inputs, dtypes))


def _on_its_own_thread(
    body: Body, name: str | None, inputs: Sequence[Any], dtypes: list[Any]
) -> list[Any]:
    """A session runs any part of a graph, so one collective cannot be made to depend on another.

    They match by name instead, and must not block the session's threads, of which there may be
    just one. A dataset is the only place where a graph runs Python on a thread of its own.
    """
    dataset = tf.data.Dataset.from_tensors((0, *inputs)).map(
        no_autograph(lambda _, *tensors: tuple(_python_op(body, name, tensors, dtypes)))
    )
    structure = {"output_types": dtypes, "output_shapes": [None] * len(dtypes)}
    threaded = tf.raw_ops.PrivateThreadPoolDataset(
        input_dataset=tf.data.experimental.to_variant(dataset), num_threads=1, **structure
    )
    return list(tf.raw_ops.DatasetToSingleElement(dataset=threaded, **structure))
