"""Keeps the collectives of a `tf.function` in program order.

TensorFlow orders a cond, a loop or an inner function by the variables that it uses, and by nothing
else. So all collectives write to one variable, and whatever contains one keeps its place.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, Callable

import tensorflow as tf
from tensorflow.python.saved_model.save_context import in_save_context


def in_turn(add_collective: Callable[[], list[Any]]) -> list[Any]:
    """Adds a collective to the graph that is being built, and returns its outputs."""
    if in_save_context():  # a SavedModel refuses a variable that is not the model's
        return add_collective()
    graph = tf.compat.v1.get_default_graph()
    write = functools.partial(tf.raw_ops.AssignVariableOp, resource=_handle_in(graph), value=0.0)
    # Some graphs, such as wrap_function's, get no order from their variables.
    with tf.control_dependencies(getattr(graph, "_hpcdl_last_collective", [])):
        start = write()
    with tf.control_dependencies([start]):
        outputs = add_collective()
    with tf.control_dependencies([outputs[0].op]):
        graph._hpcdl_last_collective = [write()]
    return outputs


def _handle_in(graph: Any) -> Any:
    # The gradient of a loop can capture only what the graph around it has.
    if getattr(graph, "is_control_flow_graph", False):
        return graph.capture(_handle_in(graph.outer_graph))
    return graph.capture(_variable().handle)


@functools.cache
def _variable() -> Any:
    with tf.init_scope(), tf.device("CPU:0"):
        variable = tf.Variable(0.0, trainable=False, name="hpcdl_order")
        _order_backward_graphs(variable.handle)
    return variable


def _order_backward_graphs(handle: Any) -> None:
    """For a tape around a `tf.function`, TensorFlow derives a graph without any order."""
    # Its module has had several names.
    traced = tf.function(lambda: None, autograph=False).get_concrete_function()
    module: Any = inspect.getmodule(type(traced))
    finish = module._create_forward_backward_with_graph

    @functools.wraps(finish)
    def order_and_finish(attrs: Any, forward: Any, backward: Any) -> Any:
        for outer, inner in backward.captures:
            if outer is handle:
                users = sorted(set(inner.consumers()), key=lambda op: op._id)
                for earlier, later in zip(users, users[1:]):
                    later._add_control_input(earlier)
        return finish(attrs, forward, backward)

    module._create_forward_backward_with_graph = order_and_finish
