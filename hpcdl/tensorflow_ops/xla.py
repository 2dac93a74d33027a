"""XLA cannot compile a collective, so Keras has to be kept from asking it to."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import tensorflow as tf

from hpcdl.runtime import driver_link, session


def refuse_xla() -> None:
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise NotImplementedError(
            "hpcdl's collectives cannot run under jit_compile=True. Compile the forward and "
            "backward passes in a function of their own, and reduce the gradients outside it; "
            "or pass jit_compile=False"
        )


@functools.cache
def keep_xla_from_training_steps() -> None:
    """Keras decides on XLA without asking the optimizer, and turns it on when it sees a GPU."""
    model_class = tf.keras.Model
    make_train_function = model_class.make_train_function

    @functools.wraps(make_train_function)
    def without_xla(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _may_communicate(model) and model.jit_compile:
            warnings.warn(
                "this model runs without XLA, which cannot compile hpcdl's collectives. "
                "compile(jit_compile=False) says so outright.",
                RuntimeWarning,
                stacklevel=3,
            )
            model.jit_compile = False
            model.train_function = None
        return make_train_function(model, *args, **kwargs)

    model_class.make_train_function = without_xla


def _may_communicate(model: Any) -> bool:
    optimizer = getattr(model, "optimizer", None)
    for each in (optimizer, getattr(optimizer, "inner_optimizer", None)):
        if (distribution := getattr(each, "_distribution", None)) is not None:
            return not distribution.reducer.changes_nothing()
    has_own_step = type(model).train_step is not tf.keras.Model.train_step
    has_peers = session.place is not None and session.place.size > 1
    return has_own_step and (has_peers or driver_link.is_elastic())
