"""Elastic training for TensorFlow: `hvd.elastic`."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, cast

import tensorflow as tf

from hpcdl.elastic import HostsUpdatedInterrupt, ObjectState, State, StateLostError, retry
from hpcdl.elastic.accumulations import AccumulationsHandler
from hpcdl.elastic.handlers import StateHandler
from hpcdl.elastic.retry import F
from hpcdl.elastic.variables import VariablesHandler
from hpcdl.runtime.training import gradients
from hpcdl.tensorflow import optimizer
from hpcdl.tensorflow_ops import errors
from hpcdl.tensorflow_ops.reduction import history

__all__ = [
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "StateLostError",
    "TensorFlowKerasState",
    "TensorFlowState",
    "run",
]

retry.forget_unfinished_step += [gradients.forget_steps, history.forget_all, optimizer.forget_steps]


def run(func: F) -> F:
    """`hpcdl.elastic.run`, which also knows a lost rank by the error of a graph."""

    @functools.wraps(func)
    def with_own_errors(*args: Any, **kwargs: Any) -> Any:
        with errors.unwrapping_stops():
            return func(*args, **kwargs)

    return cast(F, retry.run(with_own_errors))


class _ListHandler(AccumulationsHandler):
    """A list of variables does not tell which optimizers train them, so all of them count."""

    def _reducers(self) -> dict[int, gradients.StepReducer]:
        return dict(gradients.accumulating)


class TensorFlowState(ObjectState):
    """`variables` are by default the global ones of a `tf.compat.v1` graph.

    A keyword argument may also be a variable, a `tf.Module`, or a Keras model or optimizer.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: Any = None, **kwargs: Any
    ) -> None:
        if tf.compat.v1.executing_eagerly_outside_functions():
            session = None
        elif session is None and (session := tf.compat.v1.get_default_session()) is None:
            raise ValueError("in a tf.compat.v1 graph, TensorFlowState needs a session")
        self.session = session
        listed = list(tf.compat.v1.global_variables() if variables is None else variables)
        if not all(map(gradients.is_variable, listed)):
            raise ValueError("variables takes a list of variables, such as model.variables")
        super().__init__(**kwargs)
        self.variables = listed
        self._handlers["variables"] = _ListHandler(listed, list, session)

    def _make_handler(self, value: Any) -> StateHandler | None:
        if isinstance(value, tf.Variable):
            return VariablesHandler(value, lambda variable: [variable], self.session)
        if isinstance(value, (tf.keras.layers.Layer, tf.keras.optimizers.Optimizer)):
            from hpcdl.keras.elastic import handlers  # which imports this module

            return handlers.handler_of(value)
        if isinstance(value, tf.Module):
            return VariablesHandler(value, lambda module: list(module.variables), self.session)
        return super()._make_handler(value)


class TensorFlowKerasState(ObjectState):
    """A built Keras model, and its optimizer or another. `backend` is for Horovod's sake."""

    def __init__(
        self, model: Any, optimizer: Any = None, backend: Any = None, **kwargs: Any
    ) -> None:
        from hpcdl.keras.elastic import handlers  # which imports this module

        self._keras_handler_of = handlers.handler_of
        super().__init__(model=model, optimizer=handlers.prepared(model, optimizer), **kwargs)

    def _make_handler(self, value: Any) -> StateHandler | None:
        return self._keras_handler_of(value) or super()._make_handler(value)
