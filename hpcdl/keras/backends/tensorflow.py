"""What `hpcdl.keras` needs of the TensorFlow back end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import tensorflow as tf

from hpcdl.tensorflow_ops import variables as variable_ops
from hpcdl.tensorflow_ops.graphs import no_autograph as never_compiled
from hpcdl.tensorflow_ops.reduction.reducer import TensorReducer as Reducer

__all__ = [
    "Reducer",
    "broadcast_variables",
    "is_running",
    "never_compiled",
    "once_built",
    "to_tensor",
]

to_tensor = tf.convert_to_tensor
is_running = tf.executing_eagerly


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    broadcasting = variable_ops.broadcast_variables(variables, root_rank)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        run_in_keras_session(broadcasting)


def once_built(model: Any, action: Callable[[], None]) -> None:
    """Calls `action` before the first step of `fit`, which is also what creates the variables."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        model._make_train_function()
        action()
        return
    is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
    if is_eager and type(model).train_step is not tf.keras.Model.train_step:
        action()  # only running it would tell which variables it makes
        return
    train_step, pending = model.train_step, [action]

    def build_first(data: Any) -> Any:
        if pending:
            if is_eager:
                _build_for_standard_step(model, data)
            else:
                specs = tf.nest.map_structure(tf.type_spec_from_value, data)
                tf.function(lambda batch: train_step(batch)).get_concrete_function(specs)
            with tf.init_scope():
                pending.pop()()
            model.train_step = train_step
        return train_step(data)

    model.train_step = build_first
    model.make_train_function(force=True)


def _build_for_standard_step(model: Any, data: Any) -> None:
    model(tf.keras.utils.unpack_x_y_sample_weight(data)[0], training=False)
    optimizer = model.optimizer
    if not hasattr(optimizer, "built"):  # tf-keras, whose loss scaler has no state to build
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if not getattr(optimizer, "built", False):
        build = getattr(optimizer, "_create_all_weights", None) or optimizer.build
        build(model.trainable_weights)


def keras_session() -> Any:
    """None outside a `tf.compat.v1` graph."""
    is_eager = tf.compat.v1.executing_eagerly_outside_functions()
    return None if is_eager else tf.compat.v1.keras.backend.get_session()


def run_in_keras_session(op: Any) -> Any:
    return tf.compat.v1.keras.backend.get_session().run(op)
