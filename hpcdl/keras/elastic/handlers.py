"""Saves, restores and broadcasts Keras's models and optimizers."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from hpcdl.elastic.handlers import StateHandler
from hpcdl.elastic.variables import VariablesHandler
from hpcdl.keras.functions import _optimizers_of
from hpcdl.keras.library import BACKEND, KERAS_3, backend, keras
from hpcdl.keras.optimizer import distribution_of
from hpcdl.runtime import arrays
from hpcdl.runtime.gradients import Gradients, is_variable
from hpcdl.runtime.objects import broadcast_object
from hpcdl.runtime.operations import Sum

Accumulations = list[tuple[int, Gradients]]
"""For each unfinished step, its passes so far and the gradients over all ranks, as arrays."""

_OPTIMIZERS = (keras.optimizers.Optimizer,)
if not KERAS_3:
    _OPTIMIZERS += (keras.optimizers.legacy.Optimizer, keras.mixed_precision.LossScaleOptimizer)  # type: ignore[assignment]


def prepared(model: Any, optimizer: Any) -> Any:
    """The optimizer to keep, with the variables that it would create at its first step."""
    if not getattr(model, "built", False):
        raise ValueError("the model must be built; call it on a batch, or give it an Input")
    compiled = getattr(model, "optimizer", None)
    optimizer = compiled if optimizer is None else optimizer
    if optimizer is not None and not _is_built(optimizer):
        stepping = optimizer if KERAS_3 else getattr(optimizer, "inner_optimizer", optimizer)
        build = getattr(stepping, "_create_all_weights", None) or stepping.build
        build(model.trainable_weights)
    return optimizer


def handler_of(value: Any) -> StateHandler | None:
    if isinstance(value, _OPTIMIZERS):
        return _OptimizerHandler(value)
    if isinstance(value, keras.layers.Layer):
        return VariablesHandler(value, _model_variables, _session())
    return VariablesHandler(value, lambda v: [v], _session()) if is_variable(value) else None


def _session() -> Any:
    return backend.keras_session() if BACKEND == "tensorflow" else None


def _is_built(optimizer: Any) -> bool:
    stepping = optimizer if KERAS_3 else getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(stepping, "get_slot"):  # a legacy one
        return bool(stepping.weights)
    return bool(stepping.built if KERAS_3 else getattr(stepping, "_built", False))


def _model_variables(model: Any) -> list[Any]:
    """With the optimizers that a GAN keeps, and without the seeds by which ranks differ."""
    compiled = getattr(model, "optimizer", None)
    kept = [each for each in _optimizers_of(model) if each is not compiled]
    return [*model.weights, *(variable for each in kept for variable in _optimizer_variables(each))]


def _optimizer_variables(optimizer: Any) -> list[Any]:
    if not _is_built(optimizer):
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


class _OptimizerHandler(VariablesHandler):
    """Also keeps what has been accumulated, if a commit falls between two steps."""

    _pooled: Accumulations | None = None

    def __init__(self, value: Any) -> None:
        super().__init__(value, _optimizer_variables, _session())

    def save(self) -> None:
        super().save()
        pooled, self._pooled = self._pooled, None
        self._accumulations = self._own_accumulations() if pooled is None else pooled

    def restore(self) -> None:
        super().restore()
        self.reset()

    def sync(self) -> None:
        super().sync()
        self._install(broadcast_object(self._own_accumulations(), self.source))

    def reset(self) -> None:
        self._install(self._accumulations)

    def has_local_gradients(self) -> bool:
        return self._reducer() is not None and bool(self._reducer().unfinished_steps())

    def pool_gradients(self) -> None:
        process_set = self._reducer().process_set
        if process_set.included():
            average = lambda each: arrays.allreduce(each, process_set=process_set)  # noqa: E731
            self._pooled = _mapped(average, self._own_accumulations())

    def commit_contents(self) -> Any:
        return {"variables": super().commit_contents(), "accumulations": self._accumulations}

    def load_commit_contents(self, contents: Any) -> None:
        self._install(contents["accumulations"])
        super().load_commit_contents(contents["variables"])

    def _reducer(self) -> Any:
        distribution = distribution_of(self.value)
        return distribution and distribution.reducer

    def _shares(self) -> int:
        return len(self._reducer().process_set.ranks) if self._reducer().op == Sum else 1

    def _own_accumulations(self) -> Accumulations:
        """As they would be if all ranks had this one's gradients."""
        steps = self._reducer().unfinished_steps() if self._reducer() else []
        to_array = keras.ops.convert_to_numpy if KERAS_3 else np.asarray
        return _mapped(lambda each: np.asarray(to_array(each) * self._shares()), steps)

    def _install(self, accumulations: Accumulations) -> None:
        self._pooled = None
        if self._reducer() is not None:
            shares = _mapped(lambda each: each / self._shares(), accumulations)
            self._reducer().resume_steps(shares)


def _mapped(function: Callable[[Any], Any], steps: Accumulations) -> Accumulations:
    return [(n, [None if each is None else function(each) for each in sums]) for n, sums in steps]
