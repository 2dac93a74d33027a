"""What `hpcdl.keras` needs of the TensorFlow back end."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf

from hpcdl.tensorflow.functions import broadcast_variables
from hpcdl.tensorflow.graphs import no_autograph as never_compiled
from hpcdl.tensorflow.reducer import TensorReducer as Reducer

__all__ = ["Reducer", "broadcast_variables", "never_compiled", "once_built", "to_tensor"]

to_tensor = tf.convert_to_tensor


def once_built(model: Any, action: Callable[[], None]) -> None:
    """Calls `action` before the first step of `fit`, which is also what creates the variables."""
    if model.run_eagerly or tf.config.functions_run_eagerly():
        return
    train_step, pending = model.train_step, [action]

    def build_first(data: Any) -> Any:
        if pending:
            specs = tf.nest.map_structure(tf.type_spec_from_value, data)
            with tf.init_scope():
                tf.function(lambda batch: train_step(batch)).get_concrete_function(specs)
                pending.pop()()
            model.train_step = train_step
        return train_step(data)

    model.train_step = build_first
    model.make_train_function(force=True)


def run_in_keras_session(op: Any) -> Any:
    return tf.compat.v1.keras.backend.get_session().run(op)
