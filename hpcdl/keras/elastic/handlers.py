"""Saves, restores and broadcasts Keras's models and optimizers."""

from __future__ import annotations

from typing import Any

from hpcdl.elastic.accumulations import AccumulationsHandler
from hpcdl.elastic.handlers import StateHandler
from hpcdl.elastic.variables import VariablesHandler
from hpcdl.keras.functions import _optimizers_of, build, is_built
from hpcdl.keras.library import BACKEND, KERAS_3, backend, keras
from hpcdl.keras.optimizer import distribution_of
from hpcdl.runtime.training.gradients import StepReducer, is_variable

_OPTIMIZERS = (keras.optimizers.Optimizer,)
if not KERAS_3:
    _OPTIMIZERS += (keras.optimizers.legacy.Optimizer, keras.mixed_precision.LossScaleOptimizer)  # type: ignore[assignment]


def prepared(model: Any, optimizer: Any) -> Any:
    """The optimizer to keep, with the variables that it would create at its first step."""
    if not getattr(model, "built", False):
        raise ValueError("the model must be built; call it on a batch, or give it an Input")
    compiled = getattr(model, "optimizer", None)
    optimizer = compiled if optimizer is None else optimizer
    if optimizer is not None and not is_built(optimizer):
        build(optimizer, model.trainable_weights)
    return optimizer


def handler_of(value: Any) -> StateHandler | None:
    if isinstance(value, _OPTIMIZERS):
        return _OptimizerHandler(value, _optimizer_variables, _session())
    if isinstance(value, keras.layers.Layer):
        return _ModelHandler(value, _model_variables, _session())
    return VariablesHandler(value, lambda v: [v], _session()) if is_variable(value) else None


def _session() -> Any:
    return backend.keras_session() if BACKEND == "tensorflow" else None


def _kept_optimizers(model: Any) -> list[Any]:
    compiled = getattr(model, "optimizer", None)
    return [each for each in _optimizers_of(model) if each is not compiled]


def _model_variables(model: Any) -> list[Any]:
    """With the optimizers that a GAN keeps, and without the seeds by which ranks differ."""
    kept = _kept_optimizers(model)
    return [*model.weights, *(variable for each in kept for variable in _optimizer_variables(each))]


def _optimizer_variables(optimizer: Any) -> list[Any]:
    if not is_built(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} has yet to create its variables, so they could not be "
            "restored; call its build(variables) before making the state"
        )
    listed = optimizer.variables
    variables = list(listed() if callable(listed) else listed)
    if not KERAS_3:  # which leaves these out
        scale = getattr(optimizer, "_loss_scale", None)
        variables += [getattr(scale, name, None) for name in ("current_loss_scale", "counter")]
        variables.append(optimizer.learning_rate)
    return list(filter(is_variable, variables))


class _OptimizerHandler(AccumulationsHandler):
    def _optimizers(self) -> list[Any]:
        return [self.value]

    def _reducers(self) -> dict[int, StepReducer]:
        distributions = enumerate(map(distribution_of, self._optimizers()))
        return {at: each.reducer for at, each in distributions if each is not None}

    def _count_updates(self) -> None:
        for at, reducer in self._reducers().items():
            if reducer.passes_per_step > 1:
                counter = [self._optimizers()[at].iterations]
                self._write(counter, [self._read(counter)[0] // reducer.passes_per_step])


class _ModelHandler(_OptimizerHandler):
    def _optimizers(self) -> list[Any]:
        return _kept_optimizers(self.value)
